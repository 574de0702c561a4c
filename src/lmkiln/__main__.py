"""`python -m lmkiln` is the `lmkiln` command."""

import sys

from lmkiln.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
