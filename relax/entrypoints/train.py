"""`python3 -m relax.entrypoints.train FLAGS` is `relax train FLAGS`, with slime's defaults where they differ."""

import sys

from relax.cli.main import main
from relax.config.foreign import ENTRYPOINT_FLAG

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:], ENTRYPOINT_FLAG]))
