"""Lets a process be found and asked for its stacks, by others of the same user on its node.

It listens on an abstract Unix socket, whose name says which process of which run it is. The kernel lists that name
for exactly as long as the process lives, frozen or not, so nothing is left behind and no controller has to answer.
"""

import asyncio
import contextlib
import faulthandler
import hashlib
import json
import os
import secrets
import signal
import socket
import struct
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from relax.stacks.collectives import recorded_collectives
from relax.stacks.snapshot import Frame

PREFIX = "relax-stacks-v1"
DUMP_FILE = "relax-stacks"
DUMP_SIGNAL = signal.SIGURG
"""A process ignores it by default, so it can end nothing."""

_calls = 0
_servers: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_servers() -> None:
    """A fork that kept one would seem to be its parent, frozen, once that has ended."""
    for server in _servers:
        server.close()


os.register_at_fork(after_in_child=_close_servers)


def key_of(job: str) -> str:
    """What a job's processes have in their sockets' names."""
    return hashlib.blake2b(job.encode(errors="replace"), digest_size=8).hexdigest()


def note_progress() -> None:
    """Tells a process that is in the same place at every look, but in a new call, from one that is stuck."""
    global _calls
    _calls += 1


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id of the other end."""
    return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[:2]


def _frame(frame: Any, line: int | None) -> Frame:
    return Frame(frame.f_code.co_name, frame.f_code.co_filename, line or 0)


def threads_here() -> list[list[Frame]]:
    """Of every thread but the caller's."""
    tops = [top for ident, top in sys._current_frames().items() if ident != threading.get_ident()]
    return [[_frame(*each) for each in traceback.walk_stack(top)][::-1] for top in tops]


def _awaiting(coroutine: Any) -> Iterator[Frame]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield _frame(frame, frame.f_lineno)
        coroutine = coroutine.cr_await


class Listener:
    """Does nothing outside Linux, or where the kernel refuses it."""

    def __init__(self, key: str, role: str, index: int = 0, count: int = 0) -> None:
        self._loop, self._stack = asyncio._get_running_loop(), contextlib.ExitStack()
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._listen(f"\0{PREFIX}/{key}/{role.replace(' ', '_')}/{index}/{count}/{secrets.token_hex(4)}")

    def _listen(self, address: str) -> None:
        server = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(address)
        server.listen(1024)
        _servers.add(server)
        threading.Thread(target=self._serve, args=[server], name="relax-stacks", daemon=True).start()
        self._stack.callback(server.shutdown, socket.SHUT_RDWR)  # Wakes the thread.
        if signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL:
            # This handler needs no GIL, so it gets through where a stuck call holds that and ptrace is forbidden.
            self._stack.callback(os.close, dump := os.memfd_create(DUMP_FILE))
            faulthandler.register(DUMP_SIGNAL, dump)
            self._stack.callback(faulthandler.unregister, DUMP_SIGNAL)

    def _serve(self, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as connection, contextlib.suppress(Exception):  # The asker may have given up.
                    connection.settimeout(10)
                    if peer_of(connection)[1] in (0, os.getuid()):
                        self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        """In two lines, since reading the flight recorder can block on a GPU that hangs."""
        tasks = asyncio.all_tasks(self._loop) if self._loop else ()
        waiting = list({tuple(_awaiting(task.get_coro())) for task in tasks} - {()})
        connection.sendall(json.dumps({"threads": threads_here(), "tasks": waiting, "calls": _calls}).encode() + b"\n")
        connection.sendall(json.dumps(list(map(asdict, recorded_collectives()))).encode() + b"\n")

    def close(self) -> None:
        self._stack.close()
