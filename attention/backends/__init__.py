"""One file for each library. Each lists its backends in BACKENDS."""
