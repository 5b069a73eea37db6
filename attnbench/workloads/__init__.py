"""What is measured: a built-in model, a transformers model, a user's model, or the operator alone."""
