"""A user's unchanged training script: how it is started, and what runs inside its processes."""
