"""`python train.py CONFIG [key=value ...]` is `attnbench run CONFIG [key=value ...]`."""

import sys

from attnbench.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
