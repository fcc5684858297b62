"""`python train.py [overrides]` is `robustnets train [overrides]`."""

import sys

from robustnets.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
