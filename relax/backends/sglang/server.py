"""The processes of one SGLang server, and their output."""

import collections
import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import NoReturn

import psutil

from relax.errors import RelaxError, UsageError
from relax.liveness import is_alive

LAUNCHER = Path(__file__).with_name("launch.py")
LAST_LINES = 40
BAD_FLAG = "sglang serve: error: "
SCHEDULER = "sglang::sched"
"""How the title of each rank's process begins."""


class Server:
    """Starts a server on loopback. It ends with this process, however that ends."""

    def __init__(self, python: str, flags: list[str], environment: dict[str, str]) -> None:
        self.key = secrets.token_hex(24)
        self.echo = "--log-level" in flags
        """Whether its output is copied to our stderr. Otherwise it is only kept, to explain a failure."""
        self._lines: collections.deque[str] = collections.deque(maxlen=LAST_LINES)
        # Bound but not listening, this keeps the port from others for the minutes until the server takes it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        # Not under TMPDIR, which may be too long for the paths of the server's sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="relax-sglang-", dir="/tmp"))
        private = {"RELAX_SGLANG_FOLDER": str(self.folder), "TMPDIR": str(self.folder)}
        if "--dist-init-addr" not in flags:
            # By default, its ranks' rendezvous is at a port that is open on every interface.
            private["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self.folder}/ranks"
        command = [python, "-u", str(LAUNCHER), "--log-level", "warning", *flags, "--host=127.0.0.1", f"--port={port}"]
        try:
            self._process = subprocess.Popen(
                command,
                env=environment | private,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            self._release()
            raise UsageError(f"--sglang-python {python} cannot be run: {error.strerror}.") from None
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{self.key}\n".encode())
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for raw in output:
                # Keeps only the last state of a progress bar.
                line = raw.decode(errors="replace").rstrip().rpartition("\r")[2].replace(self.key, "[key]")
                if line:
                    self._lines.append(line)
                    if self.echo:
                        print(line, file=sys.stderr, flush=True)

    def last_lines(self) -> str:
        return "Its last lines:\n" + "\n".join(list(self._lines)) if self._lines else "It wrote nothing."

    def raise_if_dead(self, when: str, grace: float = 0) -> None:
        """`grace` is how many seconds to wait for the process to exit."""
        try:
            status = self._process.wait(grace)
        except subprocess.TimeoutExpired:
            return
        self.stop()
        if self._lines and self._lines[-1].startswith(BAD_FLAG):
            raise UsageError(f"SGLang refused a --sglang-* flag: {self._lines[-1].removeprefix(BAD_FLAG)}")
        how = f"exit status {status}" if status >= 0 else f"signal {-status}"
        raise RelaxError(f"The SGLang server died {when} ({how}). {self.last_lines()}")

    def watch(self) -> NoReturn:
        """Raises when the server or any of its ranks has died. Beyond node rank 0, a server may outlive its ranks."""
        ranks: set[psutil.Process] = set()
        while True:
            self.raise_if_dead("there", grace=0.5)
            ranks |= self._ranks()
            if lost := next((rank for rank in ranks if not is_alive(rank)), None):
                how = f"a rank's process, {lost.pid}, has ended"
                raise RelaxError(f"The SGLang server died there ({how}). {self.last_lines()}")

    def _ranks(self) -> set[psutil.Process]:
        """A rank's own forks, which have its title and may end, are left out."""
        found = set()
        for process in psutil.Process(self.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.ppid())
                if process.name().startswith(SCHEDULER) and not parent.name().startswith(SCHEDULER):
                    found.add(process)
        return found

    def stop(self) -> None:
        assert self._process.stdin
        if self._process.stdin.closed:
            return
        self.echo = False
        self._process.stdin.close()
        # The output ends when the launcher's watchdog exits, which it does last.
        self._reader.join(10)
        if self._process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._release()

    def _release(self) -> None:
        self._reservation.close()
        shutil.rmtree(self.folder, ignore_errors=True)
