"""The controller's part in finding a hang: it answers `relax stacks`, and has its event loop watched.

Time limits are kept by that loop. So they cannot catch what blocks it: the user's code, or a trainer in this process.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator

from relax.jobs.processes import python_module
from relax.process import is_our_command
from relax.record import Recorder
from relax.stacks import report
from relax.stacks.frames import work_in
from relax.stacks.listener import Listener, threads_here
from relax.stacks.probe import watch_this_node
from relax.stacks.watchdog import WATCH_SECONDS, tick_of
from relax.tasks import in_background

CLOSING_SECONDS = 15


class Stalled(KeyboardInterrupt):
    """Raised inside a call that has blocked the event loop for too long. Like Ctrl-C, it passes through the handlers
    that would take it for one sample's fault, and asyncio lets it end the loop."""


def trainer_stalled(seconds: float, action: str, limit: str = "--stall-timeout") -> str:
    return f"the trainer stalled: it took over {seconds:g} s ({limit}) to {action}."


def _exit_if_stuck() -> None:
    if any(map(work_in, threads_here())):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


class Monitor:
    def __init__(self, key: str, role: str, seconds: float) -> None:
        self.key, self._role, self._seconds = key, role, seconds
        self._stack = contextlib.ExitStack()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._stalled = False
        self._blocked = f"the run stalled: one call blocked its event loop for over {seconds:g} s (--stall-timeout)."

    def __enter__(self) -> None:
        self._stack.callback(Listener(self.key, self._role).close)

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._watchdog = None

    def announce(self, recorder: Recorder, job: str | None, *, one_machine: bool) -> None:
        """Records what `relax stacks` needs to find the run's processes from its directory."""
        host = socket.gethostname()
        recorder.log_event("controller_started", host=host, mark=self.key, job=job, one_machine=one_machine)

    def start_watchdog(self) -> None:
        """Call it once the models are loaded, which may block for longer. Only the main thread can be interrupted."""
        if self._watchdog or sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
            return
        before = signal.signal(signal.SIGRTMIN, self._interrupt)
        self._stack.callback(signal.signal, signal.SIGRTMIN, before or signal.SIG_DFL)
        arguments = self.key, str(self._seconds), "kill" if is_our_command() else "spare"
        command, pipe = [*python_module("relax.stacks.watchdog"), *arguments], subprocess.PIPE
        watchdog = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, start_new_session=True)
        self._watchdog = self._stack.enter_context(watchdog)
        self._stack.callback(watchdog.kill)
        for end in filter(None, (watchdog.stdin, watchdog.stdout)):
            os.set_blocking(end.fileno(), False)
        self._beat(self._blocked)
        self._stack.callback(asyncio.create_task(self._keep_beating()).cancel)

    @contextlib.contextmanager
    def blocking(self, opening: str) -> Iterator[None]:
        """Gives a call that blocks the loop the whole limit. `opening` begins the message if it stalls."""
        self._beat(opening)
        try:
            yield
        finally:
            self._beat(self._blocked)

    async def explain_stall(self) -> str:
        """For a run in one process."""
        self._stalled = True
        return report.explain_stall(
            await in_background(watch_this_node, [self.key], socket.gethostname(), WATCH_SECONDS)
        )

    async def wind_up(self, close: Callable[[], Awaitable[None]]) -> None:
        """After a stall, closing a model may wait for the thread that is stuck, and so would Python's exit."""
        if not self._stalled:
            return await close()
        try:
            await asyncio.wait_for(close(), CLOSING_SECONDS)
        except TimeoutError:
            threading._register_atexit(_exit_if_stuck)  # type: ignore[attr-defined]

    def _beat(self, opening: str) -> None:
        if self._watchdog and self._watchdog.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._watchdog.stdin.write(f"{opening}\n".encode())

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(tick_of(self._seconds))
            self._beat(self._blocked)

    def _interrupt(self, *_: object) -> None:
        if self._watchdog and self._watchdog.stdout and (message := self._watchdog.stdout.read(1 << 16)):
            self._beat(self._blocked)
            raise Stalled(message.decode().strip())
