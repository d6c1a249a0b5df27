"""``gzoo train``, under its OpenMMLab name."""

import sys

from grounding_zoo.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
