"""Checks each row of a script against `as_is`: the loss and each weight's gradient, from the same weights and batch.

1. `tape.py` records how one real step gets from its batch to its loss, so that this can be repeated.
2. `passes.py` repeats it, with a row's changes or without, and leaves no trace in the training.
3. `comparison.py` says how far the two may differ, and `origin.py` finds the module where a difference begins.

`rows.py` does that for all rows of a start, between two steps.
"""
