import sys

from relax.cli.main import main

sys.exit(main())
