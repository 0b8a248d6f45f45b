"""Diagnostics that the user switches on through environment variables.

A job's variables also reach Serve's controller and proxies, which outlive it and serve other tenants. So nothing here
runs on import or from a worker hook: each train actor enables it explicitly.
"""

import faulthandler
import math
import os
import threading
import time

from relax.errors import UsageError

INTERVAL_VARIABLE = "RELAX_FAULTHANDLER_INTERVAL_SEC"


def stack_dump_interval() -> float:
    """Seconds between dumps of every thread's stack; 0 for none."""
    text = os.environ.get(INTERVAL_VARIABLE) or "0"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise UsageError(f"{INTERVAL_VARIABLE} must be a number of seconds, not {text!r}.")
    return seconds


def enable_in_train_actor() -> None:
    if seconds := stack_dump_interval():
        threading.Thread(target=_dump_every, args=[seconds], name="stack-dumps", daemon=True).start()


def _dump_every(seconds: float) -> None:
    """faulthandler's own timer reads frames without the GIL, and can crash a process that is running Python. So this
    thread dumps the stacks and keeps resetting the timer, which fires only if a stuck call holds the GIL."""
    while True:
        faulthandler.dump_traceback_later(seconds + max(seconds, 10), repeat=True, file=2)
        time.sleep(seconds)
        os.write(2, f"Stacks, every {seconds:g} s:\n".encode())
        faulthandler.dump_traceback(file=2)
