"""Whether a process still runs."""

import psutil


def is_alive(process: psutil.Process) -> bool:
    """A zombie counts as dead, since a container may have no init process to reap it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
