"""Prints stacks, with those that are alike given once."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from relax.stacks import frames
from relax.stacks.culprit import Verdict, groups, judge, names
from relax.stacks.snapshot import Frame, Snapshot

logger = logging.getLogger(__name__)

MOST_TASKS = 5


def _lines(stack: list[Frame]) -> Iterator[str]:
    """In faulthandler's form, which triage does not take for an exception."""
    return (f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in stack)


def as_text(processes: list[Snapshot], every_thread: bool = False) -> str:
    """For each group, the stack of its first process, with the most recent call last."""
    lines = []
    for alike, doing in groups(processes):
        first = alike[0]
        lines.append(
            f"{names(alike)} {doing} [{first.name + ': ' if alike[1:] else ''}pid {first.pid} on {first.node}]"
        )
        stacks = [frames.work_of(first), *frames.awaited(first)[:MOST_TASKS]]
        if every_thread or (not stacks[0] and (first.stopped or first.blocked)):
            stacks = [thread.frames for thread in first.threads] + first.tasks
        for number, stack in enumerate(filter(None, stacks)):
            lines += ["  and"] * bool(number) + list(_lines(stack))
    return "\n".join(lines)


def as_json(processes: list[Snapshot], verdict: Verdict) -> dict[str, Any]:
    def identity(process: Snapshot) -> dict[str, Any]:
        work = frames.work_of(process)
        fields = {name: getattr(process, name) for name in ("name", "role", "index", "child", "pid", "node")}
        return fields | {"frame": frames.innermost(work)._asdict() if work else None}

    def details(process: Snapshot) -> dict[str, Any]:
        fields = {name: getattr(process, name) for name in ("state", "source", "problem", "moved", "busy")}
        return fields | {
            "threads": [[frame._asdict() for frame in thread.frames] for thread in process.threads],
            "tasks": [[frame._asdict() for frame in task] for task in process.tasks],
            "collectives": list(map(asdict, process.collectives)),
        }

    return {
        "summary": verdict.summary,
        "culprits": list(map(identity, verdict.culprits)),
        "groups": [{"names": [each.name for each in alike], "doing": doing} for alike, doing in groups(processes)],
        "processes": [identity(process) | details(process) for process in processes],
    }


def explain_stall(processes: list[Snapshot], suspects: list[Snapshot] | None = None) -> str:
    """Logs the stacks, and returns the sentences that end a stall's message."""
    if processes:
        logger.warning("Stacks, with the most recent call last:\n%s", as_text(processes))
    return f"The stacks show that {judge(processes if suspects is None else suspects, overdue=True).summary}"
