"""Runs the command as `python -m actorlite`, which is also how torchrun starts it."""

import sys

from actorlite._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
