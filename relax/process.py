"""Set-up that the command and the actors share."""

import gc
import logging
import sys


def prepare_process() -> None:
    """Sends the messages of the `relax` loggers to stderr, as plain lines."""
    logger = logging.getLogger("relax")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
    logger.setLevel(logging.INFO)
    # Importing torch and transformers makes a million lasting objects. By default, a fifth of that time is collection.
    gc.set_threshold(100_000)
