"""Environment variables and processes of this machine."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import psutil

from relax.errors import UsageError
from relax.liveness import is_alive


def number_from(names: Iterable[str], lowest: int = 0, highest: int = 10**9) -> int | None:
    """The whole number in the first of these variables that is set."""
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not (text.isdecimal() and lowest <= int(text) <= highest):
                raise UsageError(f"{name} must be a whole number from {lowest} to {highest}, not {text!r}.")
            return int(text)
    return None


def path_with_our_python(path: str | None = None) -> str:
    """A PATH that finds this environment's `python3`, `ray` and `relax`, even if it was never activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), path or os.environ.get("PATH", os.defpath)])


def python_module(name: str) -> list[str]:
    """The command that runs one of our modules. A user's `secrets.py` in this folder must not hide Python's own."""
    found_through_cwd = Path(__file__).parents[2] == Path.cwd()
    return [sys.executable, *([] if found_through_cwd else ["-P"]), "-m", name]


def exit_on_sigterm() -> None:
    """Lets `finally` blocks run when a scheduler ends this process."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def shell_status(code: int) -> int:
    """Converts a return code to a shell's exit status. Python reports signal N as -N, and a shell as 128 + N."""
    return 128 - code if code < 0 else code


def set_variables(values: Mapping[str, str | None]) -> None:
    """Sets each variable, or removes it if its value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables as `set_variables` does, and restores them on exit."""
    before = {name: os.environ.get(name) for name in values}
    set_variables(values)
    try:
        yield
    finally:
        set_variables(before)


def has_ray_node() -> bool:
    """Whether this machine runs a node of any cluster."""
    return any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"]))


def wait_until_gone(processes: Iterable[psutil.Process], seconds: float) -> list[psutil.Process]:
    """Returns those that are still alive after `seconds`."""
    deadline = time.monotonic() + seconds
    alive = list(processes)
    while (alive := [process for process in alive if is_alive(process)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive


def kill(processes: Iterable[psutil.Process], seconds: float = 10) -> list[psutil.Process]:
    """Kills the processes and returns any that outlive `seconds`. psutil guards against a reused process id."""
    targets = list(processes)
    for process in targets:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.kill()
    return wait_until_gone(targets, seconds)
