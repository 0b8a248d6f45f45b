"""Shows how long work is getting on: as a bar on a terminal, and as a plain line now and then in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15.0
SECONDS_BETWEEN_DRAWS = 0.1
_bars: list[Any] = []
"""The display, while there is one. Work within other work adds its bar to it."""
_allowed = ContextVar("bars are allowed", default=True)


@contextlib.contextmanager
def without_bars() -> Iterator[None]:
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


@contextlib.contextmanager
def progress(title: str, total: int | None = None, *, logged: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount done. A line follows only such a call, so a hang stays silent.

    `logged` is false for work that logs lines of its own.
    """
    with _bar(title, total) if _allowed.get() and sys.stderr.isatty() else contextlib.nullcontext() as draw:
        pause = SECONDS_BETWEEN_DRAWS if draw else SECONDS_BETWEEN_LINES
        due = time.monotonic() + (0 if draw else pause)

        def reached(done: int) -> None:
            nonlocal due
            if (now := time.monotonic()) < due:
                return
            due, amount = now + pause, f"{done:,}" + (f" of {total:,}" if total else "")
            if draw:
                draw(done, amount)
            elif logged:
                logger.info("%s: %s", title, amount)

        yield reached


@contextlib.contextmanager
def _bar(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    if not _bars:
        name, amount = (TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[amount]"))
        console = Console(stderr=True, soft_wrap=True, highlight=False)
        options: dict[str, Any] = {"transient": True, "refresh_per_second": 4, "redirect_stdout": sys.stdout.isatty()}
        _bars.append(Progress(name, BarColumn(), amount, TimeElapsedColumn(), console=console, **options))
        _bars[0].start()
    bars = _bars[0]
    task = bars.add_task(title, total=total, amount="")
    try:
        yield lambda done, amount: bars.update(task, completed=done, amount=amount)
    finally:
        bars.remove_task(task)
        if not bars.tasks:
            _bars.pop().stop()
