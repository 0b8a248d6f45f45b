"""Calls each sink from its own thread, so that a sink that fails or hangs does not affect the run."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence

from relax.masking import masked_output
from relax.record.layout import Row
from relax.record.sinks.base import RunInfo, Sink
from relax.record.sinks.child import ChildSink
from relax.record.text import one_line

logger = logging.getLogger(__name__)

MAX_BACKLOG = 10_000
CLOSE_TIMEOUT_S = 30.0


class Feed:
    def __init__(self, sink: Sink, run: RunInfo) -> None:
        self._name = sink.name
        self._sink = ChildSink(sink) if sink.own_process else sink
        # Holds the calls to make, followed by the status to close with.
        self._queue: queue.SimpleQueue[Callable[[], None] | str] = queue.SimpleQueue()
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._work, args=(run,), name="relax-sink", daemon=True)
        self._thread.start()

    def put(self, row: Row) -> None:
        if self._queue.qsize() >= MAX_BACKLOG:
            self._warn("is not keeping up and will miss steps")
        elif self._thread.is_alive():
            at = row.get("timestamp", time.time())
            self._queue.put(lambda: self._sink.write(row["step"], _scalars(row), at))

    def rewind(self, step: int) -> None:
        self._queue.put(lambda: self._sink.rewind(step))

    def end(self, status: str) -> None:
        self._queue.put(status)

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._warn("did not finish in time and may miss the last steps")
        if isinstance(self._sink, ChildSink):
            self._sink.kill()

    def _work(self, run: RunInfo) -> None:
        try:
            if place := self._sink.open(run):
                logger.info("%s: %s", self._name, masked_output(place))
        except BaseException as error:  # Even sys.exit.
            self._warn("could not start", error)
            if isinstance(self._sink, ChildSink):
                self._sink.kill()
            return
        while not isinstance(item := self._queue.get(), str):
            try:
                item()
            except BaseException as error:
                self._warn("failed and may miss steps", error)
        try:
            self._sink.close(item)
        except BaseException as error:
            self._warn("could not finish", error)

    def _warn(self, consequence: str, error: BaseException | None = None) -> None:
        if consequence not in self._warned:
            self._warned.add(consequence)
            cause = f" ({one_line(masked_output(str(error)) or type(error).__name__, 500)})" if error else ""
            logger.warning(
                "The %s sink %s%s. The run and its recording are unaffected.", self._name, consequence, cause
            )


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
