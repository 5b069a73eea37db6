"""The main process of a run: it starts the children, in the right order, and keeps their results."""
