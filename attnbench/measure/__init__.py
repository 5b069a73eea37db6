"""What runs in the child processes: the check, the timing and the profile."""
