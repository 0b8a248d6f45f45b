"""Runs a sink in a process of its own.

Tracker clients have side effects on their process. Some reseed the global random generators, patch `fork`
and other libraries, end the process when someone presses Abort on a web page, and print into the job's log.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from relax.masking import masked_output
from relax.record.sinks.base import RunInfo, Sink

_ORPHAN_GRACE_S = 60
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from relax.record.sinks.child import serve; serve()"


class ChildSink(Sink):
    """Forwards each call to `sink` in a child, whose output goes to trackers/NAME.log in the run directory."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._process: subprocess.Popen[bytes] | None = None

    def open(self, run: RunInfo) -> str | None:
        self._log = run.run_dir / "trackers" / f"{self._sink.name.lower()}.log"
        self._log.parent.mkdir(exist_ok=True)
        pipe = subprocess.PIPE
        # In its own session, the child survives Ctrl-C and can tell the tracker how the run ended.
        command = [sys.executable, "-c", _PROGRAM, *sys.path]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        threading.Thread(target=self._copy_output, args=(self._process.stderr, self._log), daemon=True).start()
        place: str | None = self._call("open", self._sink, run)
        return place

    def write(self, step: int, metrics: Mapping[str, float], timestamp: float) -> None:
        self._call("write", step, metrics, timestamp)

    def rewind(self, step: int) -> None:
        self._call("rewind", step)

    def close(self, status: str) -> None:
        self._call("close", status)
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)  # Clients finish their uploads at exit.

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _call(self, *request: object) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()
            failure, result = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError):
            raise RuntimeError(f"its process ended; see {self._log}") from None
        if failure:
            raise RuntimeError(failure)
        return result

    def _copy_output(self, output: BinaryIO, path: Path) -> None:
        with output:
            for line in output:
                with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as log:
                    log.write(masked_output(line.decode(errors="replace")))


def serve() -> None:
    """The child's side: answers each request with (failure, result)."""
    requests: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A client that asks for a login gets no answer.
    os.dup2(2, 1)
    method = ""
    while method != "close":
        method, *arguments = requests.get()
        if method == "open":
            sink = arguments.pop(0)
        try:
            reply = ("", getattr(sink, method)(*arguments))
        except Exception as error:
            reply = (str(error) or type(error).__name__, None)
        with contextlib.suppress(BrokenPipeError):
            replies.write(pickle.dumps(reply))


def _listen(pipe: BinaryIO, requests: "queue.SimpleQueue[tuple[Any, ...]]") -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(pipe))
    # The run was killed. Tell the tracker so, but do not linger if it cannot be reached.
    signal.alarm(_ORPHAN_GRACE_S)
    for output in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    requests.put(("close", "died"))
