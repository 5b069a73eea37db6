"""A run as the main process sees it: preparation, rounds, its folder and the machine."""
