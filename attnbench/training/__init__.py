"""A cell's model with its attention swapped in, and the Lightning loop that trains it."""
