"""The record of a run, and the statistics drawn from it. Nothing here imports torch."""
