"""The check of a cell, which it must pass before it is timed."""
