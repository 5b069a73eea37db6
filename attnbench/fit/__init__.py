"""`attnbench fit`: real training, with checkpoints, logs and exports."""
