"""``gzoo test``, under its OpenMMLab name. It also takes OpenMMLab's ``CONFIG CHECKPOINT``."""

import sys

from grounding_zoo.cli import main

if __name__ == "__main__":
    arguments = sys.argv[1:]
    if len(arguments) > 1 and not any(argument.startswith("-") for argument in arguments[:2]):
        arguments.insert(1, "--weights")
    main(["test", *arguments])
