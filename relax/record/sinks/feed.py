"""Stands between the recorder and a sink, so that a sink that fails or hangs costs the run nothing."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence

from relax.record.layout import Row
from relax.record.sinks.base import RunInfo, Sink

logger = logging.getLogger(__name__)

MAX_BACKLOG = 10_000
CLOSE_TIMEOUT_S = 30.0


class Feed:
    def __init__(self, sink: Sink, run: RunInfo, redact: Callable[[str], str]) -> None:
        self._sink = sink
        self._redact = redact
        self._queue: queue.SimpleQueue[tuple[Row, float] | str] = queue.SimpleQueue()
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._work, args=(run,), name="relax-sink", daemon=True)
        self._thread.start()

    def put(self, row: Row) -> None:
        if self._queue.qsize() >= MAX_BACKLOG:
            self._warn("is not keeping up and will miss steps")
        elif self._thread.is_alive():
            self._queue.put((row, time.time()))

    def end(self, status: str) -> None:
        self._queue.put(status)

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._warn("did not finish in time and may miss the last steps")

    def _work(self, run: RunInfo) -> None:
        if not self._attempt("could not start", self._sink.open, run):
            return
        while not isinstance(item := self._queue.get(), str):
            row, now = item
            self._attempt(
                "failed and may miss steps", self._sink.write, row["step"], _scalars(row), row.get("timestamp", now)
            )
        self._attempt("could not finish", self._sink.close, item)

    def _attempt(self, consequence: str, method: Callable[..., None], *arguments: object) -> bool:
        try:
            method(*arguments)
        except BaseException as error:  # Some clients call sys.exit.
            self._warn(consequence, self._redact(" ".join(str(error).split())) or type(error).__name__)
            return False
        return True

    def _warn(self, consequence: str, cause: str = "") -> None:
        if consequence not in self._warned:
            self._warned.add(consequence)
            name, because = type(self._sink).__name__, f" ({cause[:500]})" if cause else ""
            logger.warning("%s %s%s. The run and its recording on disk are unaffected.", name, consequence, because)


def close_feeds(feeds: Sequence[Feed], status: str) -> None:
    for feed in feeds:
        feed.end(status)
    deadline = time.monotonic() + CLOSE_TIMEOUT_S
    for feed in feeds:
        feed.wait(deadline)


def _scalars(row: Row) -> dict[str, float]:
    flat: Row = {}
    for name, value in row.items():
        if isinstance(value, list):
            flat |= {f"{name}.{i}": item for i, item in enumerate(value)}
        elif name not in ("step", "timestamp"):
            flat[name] = value
    return {name: float(value) for name, value in flat.items() if isinstance(value, int | float)}
