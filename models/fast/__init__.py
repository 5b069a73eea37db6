"""What makes the built-in models fast. Each piece computes the same function as the plain code."""
