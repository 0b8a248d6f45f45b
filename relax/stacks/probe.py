"""Watches a job's processes on this machine for some seconds. It pauses none of them, and ends none."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from relax.stacks.frames import position
from relax.stacks.listener import DUMP_FILE, DUMP_SIGNAL, PREFIX, peer_of
from relax.stacks.snapshot import FOLLOWER_OF, Collective, Frame, Snapshot, Thread

ANSWER_SECONDS = 2.0
LOOKS = 6
# Above either of these, a process is computing, or is reading or writing.
BUSY_CPU_SHARE, BUSY_BYTES_A_SECOND = 0.05, 1e5

_NAME = re.compile(rf"@({PREFIX}/(\w+)/(\w+)/(\d+)/(\d+)/\w+)$", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(ANSWER_SECONDS)
        connection.connect(f"\0{address}")
        yield connection


def _listeners(keys: Collection[str], node: str) -> Iterator[tuple[Snapshot, str]]:
    """Anybody may take such a name, so the process id comes from the kernel, and other users' are left out."""
    sockets = Path("/proc/net/unix")
    listed = sockets.read_text(errors="replace") if sockets.exists() else ""
    for address, key, role, index, count in sorted(set(_NAME.findall(listed))):
        if key in keys:
            with contextlib.suppress(OSError), _connected(address) as connection:
                pid, user = peer_of(connection)
                if os.getuid() in (0, user):
                    yield Snapshot(role.replace("_", " "), int(index), int(count), pid, node), address


def _children(parent: Snapshot) -> Iterator[Snapshot]:
    """Its reward workers and its SGLang server. A program that calls `relax.train` may have others, not ours."""
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(parent.pid).children()
    for child in children:
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline())
            if "relax.rewards.worker" in command:
                yield replace(parent, pid=child.pid, child="reward worker")
            elif "relax/backends/sglang/launch.py" in command:
                yield replace(parent, pid=child.pid, child="SGLang server")
                for each in child.children(recursive=True):
                    if title := re.match(r"sglang::\w+", " ".join(each.cmdline())):
                        yield replace(parent, pid=each.pid, child=title[0])


def _frames(rows: list[list[object]]) -> list[Frame]:
    return list(map(Frame._make, rows))


def _ask(process: Snapshot, address: str) -> Snapshot | None:
    found = None
    with contextlib.suppress(OSError, ValueError), _connected(address) as connection, connection.makefile() as lines:
        answer = json.loads(lines.readline())
        threads, tasks = [Thread(_frames(each)) for each in answer["threads"]], list(map(_frames, answer["tasks"]))
        found = replace(process, source="itself", threads=threads, tasks=tasks, calls=answer["calls"])
        found.collectives = [Collective(**each) for each in json.loads(lines.readline())]
    return found


def _spied_thread(thread: dict[str, Any]) -> Thread:
    """py-spy puts a method's class before its name, which the other ways of reading a stack do not."""
    frames = [Frame(each["name"].rpartition(".")[2], each["filename"], each["line"]) for each in thread["frames"]]
    return Thread(frames[::-1], thread["owns_gil"])


def _spy(process: Snapshot) -> Snapshot:
    """Only frames are kept. py-spy can also report variables and the command line, which may hold secrets."""
    if not (program := shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy")):
        return replace(process, problem="py-spy is not installed")
    problem = "py-spy could not read it"
    for _ in range(3):  # Without a pause, reading a process that runs can fail.
        try:
            command = [program, "dump", "--json", "--nonblocking", f"--pid={process.pid}"]
            done = subprocess.run(command, capture_output=True, timeout=10)
            if re.search(rb"(?i)permission denied|not permitted", done.stderr):
                problem = "py-spy may not read it, which takes CAP_SYS_PTRACE or kernel.yama.ptrace_scope=0"
                break
            return replace(process, source="py-spy", threads=list(map(_spied_thread, json.loads(done.stdout))))
        except ValueError:
            continue
        except (OSError, subprocess.TimeoutExpired):
            break
    return replace(process, problem=problem)


def _signal(process: Snapshot) -> Snapshot | None:
    """Makes faulthandler write to the file that the listener keeps in memory. This comes last, since that handler
    reads frames without the GIL, which is safe only while no thread runs Python."""
    with contextlib.suppress(OSError, StopIteration):
        files = Path(f"/proc/{process.pid}/fd").iterdir()
        dump = next(file for file in files if os.path.realpath(file).startswith(f"/memfd:{DUMP_FILE}"))
        with dump.open(errors="replace") as file:
            file.seek(0, os.SEEK_END)
            os.kill(process.pid, DUMP_SIGNAL)
            text, deadline = "", time.monotonic() + ANSWER_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.2)
                if not (more := file.read()) and text:
                    break
                text += more
        threads = [
            Thread([Frame(function, name, int(line)) for name, line, function in _DUMPED_FRAME.findall(each)[::-1]])
            for each in text.split("\n\n")
        ]
        return replace(process, source="signal", threads=threads, problem="") if text else None
    return None


def _look(process: Snapshot, address: str) -> Snapshot:
    process = replace(process, state=psutil.Process(process.pid).status())
    listens = bool(address) and not process.stopped
    if listens and (answer := _ask(process, address)):
        return answer
    spied = _spy(process)
    return (spied.problem and listens and _signal(process)) or spied


def _usage(pid: int) -> tuple[float, float]:
    """CPU seconds and bytes of I/O, with its children's, since it may wait for a compiler."""
    seconds = moved = 0.0
    for each in [process := psutil.Process(pid), *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error, AttributeError):  # Some kernels count no I/O.
            seconds += sum(each.cpu_times()[:4])
            moved += each.io_counters().read_chars + each.io_counters().write_chars
    return seconds, moved


def _has_moved(looks: list[Snapshot]) -> bool:
    counters = {(look.calls, repr(look.collectives)) for look in looks if look.source == "itself"}
    return len(counters) > 1 or len({position(look) for look in looks if look.threads}) > 1


def _watch(process: Snapshot, address: str, seconds: float) -> Snapshot | None:
    """None if it ends meanwhile. Usage is measured between the looks, since answering takes CPU time too."""
    deadline, pause = time.monotonic() + seconds, seconds / (LOOKS - 1)
    try:
        looks, cpu, moved = [_look(process, address)], 0.0, 0.0
        while len(looks) < 2 or time.monotonic() < deadline:
            before = _usage(process.pid)
            time.sleep(pause)
            after = _usage(process.pid)
            cpu, moved = cpu + after[0] - before[0], moved + after[1] - before[1]
            looks.append(_look(process, address))
    except psutil.Error:
        return None
    paused = pause * (len(looks) - 1)
    busy = cpu > BUSY_CPU_SHARE * paused or moved > BUSY_BYTES_A_SECOND * paused
    # One long call is no hang, so a process counts as unable to answer only if it never did.
    answered = [look for look in looks if look.source == "itself" and not looks[-1].stopped]
    last = (answered or [look for look in looks if look.threads] or looks)[-1]
    return replace(last, state=looks[-1].state, moved=_has_moved(looks), busy=busy)


def watch_this_node(keys: Collection[str], node: str, seconds: float, only: str | None = None) -> list[Snapshot]:
    """The processes that listen under one of the keys, or `only` that of one name, and their children."""
    targets: list[tuple[Snapshot, str]] = []
    for listener, address in _listeners(keys, node):
        owner = replace(listener, role=listener.role.removeprefix(FOLLOWER_OF))
        if only in (None, owner.name):
            targets += [(owner, address)] * (owner == listener) + [(child, "") for child in _children(owner)]
    with ThreadPoolExecutor(len(targets) or 1) as threads:
        return list(filter(None, threads.map(lambda target: _watch(target[0], target[1], seconds), targets)))
