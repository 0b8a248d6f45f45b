"""One writer to a run directory. The kernel holds the lock, so it ends with its process, however that ends."""

import contextlib
import fcntl
import logging
import os
import socket
import time
import weakref
from pathlib import Path

from relax.errors import UsageError
from relax.record.layout import LOCK, Row, decode, encode

logger = logging.getLogger(__name__)

HEARTBEAT_S = 10.0
_held: "weakref.WeakSet[RunLock]" = weakref.WeakSet()


class RunLock:
    def __init__(self, folder: Path) -> None:
        self._path = folder / LOCK
        self._file = self._path.open("a+b", buffering=0)
        if not self._acquire():
            self._file.close()
            owner = _owner(self._path)
            raise UsageError(
                f"{folder} is in use by process {owner.get('pid', '?')} on {owner.get('host', '?')}. "
                "Stop that run, or choose another run directory."
            )
        self._file.truncate(0)
        self._file.write(encode({"host": socket.gethostname(), "pid": os.getpid()}))
        _held.add(self)

    def _acquire(self) -> bool:
        for _ in range(10):  # A reader that asks whether the run is alive holds the lock for an instant.
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.03)
                continue
            except OSError:
                logger.warning("The file system of %s has no locks: nothing keeps a second run out.", self._path.parent)
            return True
        return False

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path)

    def release(self) -> None:
        self._file.close()


def _owner(path: Path) -> Row:
    return decode(path.read_bytes()) or {}


def is_held(folder: Path) -> bool:
    """Whether a live process is recording in `folder`."""
    path = folder / LOCK
    try:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except OSError:
                pass
            else:
                if _owner(path).get("host") == socket.gethostname():
                    return False
        # Some shared file systems have no locks, or keep them to one host. There the heartbeat has to do.
        return time.time() - path.stat().st_mtime < 6 * HEARTBEAT_S
    except OSError:
        return False


def _release_in_child() -> None:
    """A forked data loader that outlives its parent must not keep the directory locked."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
