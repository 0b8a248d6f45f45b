"""Reads a log from a file or from standard input."""

import gzip
import logging
import os
import sys
import time
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import cast

from relax.errors import UsageError
from relax.logs.blocks import BLOCK

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def read_log(name: str, *, follow: bool = False) -> Iterator[bytes]:
    """The bytes of a file, or of standard input for `-`, unpacked if they are gzip."""
    try:
        if name == "-":
            yield from _chunks(cast(BufferedReader, sys.stdin.buffer))
        elif follow and Path(name).is_file() and not name.endswith(".gz"):
            yield from _follow(Path(name))
        else:
            with Path(name).open("rb") as file:
                yield from _chunks(file)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read the log {name}: {getattr(error, 'strerror', None) or error}.") from None


def _chunks(file: BufferedReader) -> Iterator[bytes]:
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    if not source.peek(1):
        logger.warning("The log is empty.")
    while chunk := source.read1(BLOCK):
        yield chunk


def _follow(path: Path) -> Iterator[bytes]:
    """Reads for ever, and starts again when the file is truncated or replaced."""
    while True:
        with path.open("rb", buffering=0) as file:
            while (chunk := file.read(BLOCK)) or not _replaced(path, os.fstat(file.fileno()), file.tell()):
                if chunk:
                    yield chunk
                else:
                    time.sleep(_POLL_SECONDS)
        yield b"\n"


def _replaced(path: Path, opened: os.stat_result, position: int) -> bool:
    try:
        now = path.stat()
    except FileNotFoundError:
        return False  # The new file is not there yet.
    return not os.path.samestat(now, opened) or now.st_size < position
