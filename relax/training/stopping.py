"""A request to end the run at the next whole step: from a signal, or from a part that has failed."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from relax.errors import RelaxError

SIGNALS = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM", signal.SIGHUP: "SIGHUP"}


class Interrupted(RelaxError):
    def __init__(self, number: signal.Signals) -> None:
        super().__init__(f"stopped by {SIGNALS[number]}.")
        self.signal, self.exit_status = number, 128 + number


class Halted(RelaxError):
    """The doctor stopped the run."""


class Stop:
    def __init__(self) -> None:
        self._requested = asyncio.Event()
        self._reason: Exception | None = None

    def request(self, reason: Exception) -> None:
        """The first reason stands."""
        self._reason = self._reason or reason
        self._requested.set()

    def raise_if_requested(self) -> None:
        if self._reason:
            raise self._reason

    async def wait(self) -> NoReturn:
        await self._requested.wait()
        assert self._reason
        raise self._reason

    @contextlib.contextmanager
    def on_signals(self, noted: Callable[[], None]) -> Iterator[None]:
        """The handlers run at once, also while a trainer in this process blocks the event loop.

        A signal that is ignored, as SIGHUP is under nohup, stays ignored.
        """
        loop = asyncio.get_running_loop()

        def handle(number: int, _: object) -> None:
            if number == signal.SIGHUP:  # Writing to a terminal that has closed would raise.
                for descriptor in (1, 2):
                    if os.path.realpath(f"/proc/self/fd/{descriptor}").startswith(("/dev/pts/", "/dev/tty")):
                        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler)
                with contextlib.suppress(OSError):  # Unbuffered, since the signal may have interrupted a write.
                    os.write(2, b"Stopping once the last whole step is saved. Ctrl-C again leaves at once.\n")
            self._reason = self._reason or Interrupted(signal.Signals(number))
            loop.call_soon_threadsafe(self._requested.set)
            noted()

        with contextlib.ExitStack() as stack:
            for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if (before := signal.getsignal(number)) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, before or signal.SIG_DFL)
                    signal.signal(number, handle)
            yield
