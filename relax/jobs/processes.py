"""Environment variables and processes of this machine."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping

import psutil


def set_variables(values: Mapping[str, str | None]) -> None:
    """Sets each variable, or removes it if its value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """`set_variables`, undone on the way out."""
    before = {name: os.environ.get(name) for name in values}
    set_variables(values)
    try:
        yield
    finally:
        set_variables(before)


def is_alive(process: psutil.Process) -> bool:
    """A zombie counts as gone: in a container, nothing may ever collect it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(processes: Iterable[psutil.Process], seconds: float) -> list[psutil.Process]:
    """Returns those that are still alive after `seconds`."""
    deadline = time.monotonic() + seconds
    while (processes := [process for process in processes if is_alive(process)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return processes


def kill(processes: Iterable[psutil.Process], seconds: float = 10) -> list[psutil.Process]:
    """Kills the processes and returns any that outlive `seconds`. psutil guards against a reused process id."""
    targets = list(processes)
    for process in targets:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.kill()
    return wait_until_gone(targets, seconds)
