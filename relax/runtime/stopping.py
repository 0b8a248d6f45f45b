"""A request to end the run at the next whole step: from a signal, or from a part that has failed."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import NoReturn

from relax.errors import RelaxError

logger = logging.getLogger(__name__)

SIGNALS = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM", signal.SIGHUP: "SIGHUP"}


class Interrupted(RelaxError):
    def __init__(self, number: signal.Signals) -> None:
        super().__init__(f"stopped by {SIGNALS[number]}.")
        self.exit_status = 128 + number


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

    def on_signals(self, noted: Callable[[], None]) -> None:
        """A signal that is ignored, as SIGHUP is under nohup, stays so. Ray has its own handler for SIGTERM."""
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number, noted)

    def _on_signal(self, number: signal.Signals, noted: Callable[[], None]) -> None:
        if number is signal.SIGHUP:  # Writing to a terminal that has closed would raise.
            for descriptor in (1, 2):
                if os.path.realpath(f"/proc/self/fd/{descriptor}").startswith(("/dev/pts/", "/dev/tty")):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if number is signal.SIGINT:
            asyncio.get_running_loop().remove_signal_handler(number)
            logger.warning("Stopping once the last whole step is saved. Ctrl-C again leaves at once.")
        noted()
        self.request(Interrupted(number))
