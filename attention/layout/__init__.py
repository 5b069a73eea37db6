"""How tokens and masks are laid out for a kernel: orders, dense masks, block masks and biases."""
