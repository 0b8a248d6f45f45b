"""`python3 -m relax.entrypoints.train FLAGS` is `relax train FLAGS`."""

import sys

from relax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
