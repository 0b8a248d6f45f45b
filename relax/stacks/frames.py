"""Reads a process's stacks: whose code a frame is, which thread does the work, and whether that one waits."""

import functools
import re
from pathlib import Path
from typing import Literal

from relax.stacks.snapshot import Frame, Snapshot

PACKAGE = Path(__file__).parents[1]

# The last names are packages that images often install from a checkout.
_LIBRARY = re.compile(
    r"^<(?:frozen|string|exec|eval_with)|/(?:site|dist)-packages/|/lib(?:64)?/python3\.\d+/"
    r"|/(?:sglang/srt|megatron/core|src/transformers)/|/torchinductor_"
)
# Code of ours that a process is in even when it has nothing to do.
_PLUMBING = (
    *("stacks/", "record/", "jobs/", "progress.py", "rewards/worker.py", "rewards/pool.py", "sandbox/", "tasks.py"),
    *("backends/sglang/server.py", "backends/sglang/launch.py", "backends/rank_time.py"),
)
_COLLECTIVE = re.compile(r"/torch/distributed/|/p2p_communication\.py$|/relax/backends/distributed\.py$")
_ANOTHER_PART = re.compile(r"/(?:threading|selectors|subprocess|socket)\.py$|/ray/")
_SGLANG_IDLE = re.compile(r"(?:ingest|recv)_requests|on_idle|maybe_sleep|event_loop\w*|get_next_batch_to_run")
_SGLANG_WORK = re.compile(r"run_batch|process_batch_result|process_input_requests|__init__")
_DEBUGGER = re.compile(r"/bdb\.py$|/_?pydevd")


@functools.lru_cache(maxsize=4096)
def owner(file: str) -> Literal["user", "relax", "plumbing", "library"]:
    """Relax may be installed elsewhere on a node, and a user's folder may be called `relax` too."""
    _, found, inside = file.rpartition("/relax/")
    if found and (PACKAGE / inside).is_file() and not inside.startswith("starter/"):
        return "plumbing" if inside.startswith(_PLUMBING) else "relax"
    return "library" if _LIBRARY.search(file) else "user"


def work_in(frames: list[Frame]) -> list[Frame]:
    """A thread's frames from where its work begins. What started an event loop is not its work, and nor is a thread
    that the user's code keeps in the background."""
    loops = [i for i, frame in enumerate(frames) if frame.function == "_run_once" and "/asyncio/" in frame.file]
    inside = frames[loops[-1] + 1 :] if loops else frames
    owners = [owner(frame.file) for frame in inside]
    first = next((i for i, each in enumerate(owners) if each in ("relax", "plumbing")), None)
    first = 0 if loops else first
    return inside[first:] if first is not None and {"relax", "user"} & set(owners[first:]) else []


def _sglang_work_in(frames: list[Frame]) -> list[Frame]:
    """Its scheduler polls for requests without a pause, so it is at work only in some functions."""
    names = [frame.function for frame in frames if "/managers/scheduler" in frame.file]
    idle = any(map(_SGLANG_IDLE.fullmatch, names)) and not any(map(_SGLANG_WORK.fullmatch, names))
    return frames if names and not idle else []


def work_of(process: Snapshot) -> list[Frame]:
    """The frames of the thread that tells most about the process, or none if it is idle."""
    find = _sglang_work_in if "sglang" in process.child.lower() else work_in
    threads = [(frames, thread.holds_gil) for thread in process.threads if (frames := find(thread.frames))]
    best = max(threads, key=lambda t: (t[1], is_users(t[0]), not waits_for_another_part(t[0])), default=None)
    return best[0] if best else []


def is_users(frames: list[Frame]) -> bool:
    return any(owner(frame.file) == "user" for frame in frames)


def _own_depth(frames: list[Frame]) -> int:
    return max((i for i, frame in enumerate(frames) if owner(frame.file) in ("user", "relax")), default=len(frames) - 1)


def innermost(frames: list[Frame]) -> Frame:
    """The innermost frame of the user's or ours, or failing that, of anybody's."""
    return frames[_own_depth(frames)]


def collective_call(frames: list[Frame]) -> Frame | None:
    return next((frame for frame in frames[_own_depth(frames) :][::-1] if _COLLECTIVE.search(frame.file)), None)


def awaited(process: Snapshot) -> list[list[Frame]]:
    """The asyncio tasks that are in the user's code, or failing that, in an episode or a reward."""
    episodes = [
        task for task in process.tasks if "/relax/rollout/" in task[0].file and task[0].function != "next_batch"
    ]
    return [task for task in process.tasks if is_users(task)] or episodes


def waits_for_another_part(frames: list[Frame]) -> bool:
    """Whether our own code waits for a thread, an actor or a server, which is then the one to look at."""
    return bool(frames) and not is_users(frames) and bool(_ANOTHER_PART.search(frames[-1].file))


def in_debugger(process: Snapshot) -> bool:
    return any(_DEBUGGER.search(frame.file) for frame in work_of(process))


def position(process: Snapshot) -> object:
    """Changes when the process gets anywhere. A user's function may spin in a loop, so all of it is one position."""
    frames = work_of(process)
    if (first := next((i for i, frame in enumerate(frames) if owner(frame.file) == "user"), None)) is not None:
        return *frames[:first], frames[first].function
    return tuple(frames)


def shown(frame: Frame) -> str:
    return f"`{frame.function}` ({Path(frame.file).name}:{frame.line})"


def place(frames: list[Frame]) -> str:
    """The innermost frame of the user's or ours, and the library function that it has called."""
    own, last = innermost(frames), frames[-1]
    return f"in {shown(own)}" + (f", inside {shown(last)}" if owner(last.file) == "library" and last != own else "")
