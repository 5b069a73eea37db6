"""One file for each library, which lists its backends in BACKENDS. `varlen` and `custom_ops` hold what they share."""
