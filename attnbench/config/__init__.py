"""From a YAML file and the command line to the cells of a run. Nothing here imports torch."""
