"""Set-up that the command and the actors share."""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from relax.masking import MaskedStream, masked


def collect_less_often() -> None:
    """Importing torch or Serve makes many lasting objects. By default, a fifth of that time is collection."""
    gc.set_threshold(100_000)


class _Stderr:
    """Whatever stderr is when a message comes: a progress bar puts its own there, to stay below the messages."""

    def write(self, text: str) -> None:
        sys.stderr.write(masked(text))
        sys.stderr.flush()


def log_to_stderr() -> None:
    """Sends the messages of the `relax` loggers to stderr, as plain lines."""
    logger = logging.getLogger("relax")
    logger.handlers, logger.propagate = [logging.StreamHandler(_Stderr())], False
    logger.setLevel(logger.level or logging.INFO)


def prepare_process() -> None:
    log_to_stderr()
    collect_less_often()


@contextlib.contextmanager
def masked_streams(stdout: bool = True) -> Iterator[None]:
    masked_stdout = MaskedStream(sys.stdout) if stdout else sys.stdout
    with contextlib.redirect_stderr(MaskedStream(sys.stderr)), contextlib.redirect_stdout(masked_stdout):
        yield


def is_our_command() -> bool:
    """As opposed to somebody else's program that calls Relax."""
    package = getattr(sys.modules["__main__"], "__package__", None) or Path(sys.argv[0]).name
    return package.partition(".")[0] == "relax"


def use_transformers_without_torch() -> None:
    """For a controller, which reads only configs and tokenizers. transformers would import torch for those too, which
    takes seconds. It remembers that it found none, so this does nothing inside somebody else's program."""
    if not is_our_command() or {"torch", "transformers"} & sys.modules.keys():
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    logging.disable(logging.WARNING)
    try:
        from transformers.utils import is_torch_available

        is_torch_available()
    finally:
        logging.disable(logging.NOTSET)
        del sys.modules["torch"]


def without_proxy(hosts: Iterable[str] = (), also: str = "") -> dict[str, str]:
    """`no_proxy`, in both spellings, with loopback and `hosts` added to what is already exempt here and in `also`."""
    present = ",".join([os.environ.get("no_proxy", ""), os.environ.get("NO_PROXY", ""), also])
    names = [name.strip() for name in [*present.split(","), "localhost", "127.0.0.1", *hosts]]
    value = "*" if "*" in names else ",".join(dict.fromkeys(filter(None, names)))
    return {"no_proxy": value, "NO_PROXY": value}
