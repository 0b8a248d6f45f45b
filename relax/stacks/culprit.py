"""Compares a job's processes, and names the one that holds up the others."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from relax.stacks import collectives, frames
from relax.stacks.frames import work_of
from relax.stacks.snapshot import ALL_ROLES, CONTROLLER, RANK, Snapshot

MOST_NAMED = 3
MOST_RANGES = 6
ONLY_SLOW = "The stacks still change, so the work may only be slow."
AT_WORK = "The stacks change, so the job is at work."


@dataclass(frozen=True)
class Verdict:
    summary: str
    """One line. It begins in lower case, to follow other words."""
    culprits: list[Snapshot] = field(default_factory=list)


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _numbered(role: str, indices: Iterable[int]) -> str:
    """Such as "ranks 0 to 5, 7 and 9"."""
    indices, parts = sorted(set(indices)), list[str]()
    for _, pairs in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [str(index) for _, index in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    if len(parts) > MOST_RANGES:
        return f"{len(indices)} {role}s ({', '.join(parts[:MOST_RANGES])}, ...)"
    return f"{role}{'s' * (len(indices) > 1)} {_listed(parts)}"


def names(alike: list[Snapshot]) -> str:
    first = alike[0]
    if len(alike) == 1:
        return first.name
    if first.role in (CONTROLLER, ALL_ROLES):
        return f"{len(alike)} {first.child or first.role}s"
    owners = _numbered(first.role, (process.index for process in alike))
    return f"the {first.child}s of {owners}" if first.child else owners


def _waits_for_ranks(process: Snapshot) -> bool:
    """On a GPU, a rank waits wherever it next needs a result, so only the flight recorder can tell."""
    work = work_of(process)
    return bool(work) and bool(collectives.pending(process) or frames.collective_call(work))


def _waits(process: Snapshot) -> bool:
    return _waits_for_ranks(process) or frames.waits_for_another_part(work_of(process))


def _doing(process: Snapshot, exactly: bool) -> tuple[str, str]:
    """What it does, as said of one process and of several. `exactly` adds where a collective was called."""
    work, collective = work_of(process), collectives.pending(process)
    where = frames.place(work) if work else ""
    if process.stopped:
        rest = " ".join(filter(None, ["stopped by a signal", where]))
    elif process.problem:
        return f"gives no stack ({process.problem})", f"give no stack ({process.problem})"
    elif process.blocked and not process.moved:
        rest = f"{where or 'in a thread that is not ours'}, in a native call that holds the GIL"
    elif _waits_for_ranks(process):
        origin = f" from {frames.shown(frames.innermost(work))}" * (exactly or not collective)
        called = (frames.collective_call(work) or work[-1]).function
        rest = f"in {collective.operation if collective else collectives.operation_of(called)}"
        return f"waits {rest}{origin}", f"wait {rest}{origin}"
    elif not work and (tasks := frames.awaited(process)):
        return f"waits {frames.place(tasks[0])}", f"wait {frames.place(tasks[0])}"
    else:
        rest = where or "idle"
    rest += ", waiting for a disk or a driver" * (process.state == "disk-sleep" and not process.moved)
    return f"is {rest}", f"are {rest}"


def groups(processes: list[Snapshot], exactly: bool = True) -> list[tuple[list[Snapshot], str]]:
    """Those of one role that do the same, with what that is. The smallest group comes first."""
    found = defaultdict(list)
    for process in sorted(processes, key=lambda each: (each.role != RANK, each.role, each.child, each.index)):
        found[process.role, process.child, _doing(process, exactly)].append(process)
    return sorted(((alike, key[2][len(alike) > 1]) for key, alike in found.items()), key=lambda group: len(group[0]))


def _said(found: list[tuple[list[Snapshot], str]]) -> str:
    said = [f"{names(alike)} {doing}" for alike, doing in found[:MOST_NAMED]]
    more = sum(len(alike) for alike, _ in found[MOST_NAMED:])
    return ", and ".join(said + [f"{more} more {'is' if more == 1 else 'are'} elsewhere"] * bool(more))


def _blame(culprits: list[Snapshot], processes: list[Snapshot], why: str = "", exactly: bool = False) -> Verdict:
    blamed, kinds = set(map(id, culprits)), {(process.role, process.child) for process in culprits}
    peers = [p for p in processes if id(p) not in blamed and ((p.role, p.child) in kinds or _waits(p))]
    contrast = f", while {_said(groups(peers, exactly)[::-1])}" if peers else ""
    nodes = sorted({process.node for process in culprits})
    where = f"The culprits are on {_listed(nodes[:MOST_NAMED] + ['other nodes'] * (len(nodes) > MOST_NAMED))}."
    if len(culprits) == 1 and not peers:
        where = f"It is pid {culprits[0].pid} on {nodes[0]}."
    elif len(culprits) == 1:
        name = culprits[0].name
        where = f"{name[0].upper()}{name[1:]} is pid {culprits[0].pid} on {nodes[0]}."
    return Verdict(" ".join(filter(None, [f"{_said(groups(culprits))}{contrast}.", where, why])), culprits)


def _works(process: Snapshot) -> bool:
    """A controller that gets anywhere was caught in a passing chore. Where its tasks wait tells more."""
    return bool(work_of(process)) and not (process.role == CONTROLLER and not process.child and process.moved)


def _is_suspect(process: Snapshot, overdue: bool) -> bool:
    """Before any time limit has passed, computing in one place for some seconds is no fault, unless it is the user's
    code or holds the GIL. Rewards have time limits of their own."""
    work = work_of(process)
    if process.blocked and not process.moved:
        return overdue or not process.child
    if not _works(process) or _waits(process):
        return False
    if overdue:
        return True
    return not process.moved and process.child != "reward worker" and (frames.is_users(work) or not process.busy)


def _out_of_step(ranks: list[Snapshot], overdue: bool) -> Verdict | None:
    """For ranks that all wait or are idle."""
    if sides := collectives.mismatch(ranks):
        odd, usual = (next(iter(side.values())) for side in (sides[0], sides[-1]))
        why = (
            f"The collectives do not match: number {odd.number} of group {odd.group} is {odd.operation} of "
            f"{odd.inputs} on {_numbered(RANK, sides[0])}, and {usual.operation} of {usual.inputs} on "
            f"{_numbered(RANK, sides[-1])}."
        )
        return _blame([rank for rank in ranks if rank.index in sides[0]], ranks, why, exactly=True)
    missed = collectives.absent(ranks)
    late = [rank for rank in ranks if rank.index in missed]
    # A busy one may still be receiving its batch.
    if not late or not (overdue or all(collectives.pending(rank) or not rank.busy for rank in late)):
        return None
    # In a cycle, each side is absent from the other's collective, and the smaller side has strayed.
    late = [rank for rank in late if not work_of(rank)] or groups(late)[0][0]
    one = missed[late[0].index]
    why = f"The collectives do not match: {names(late)} never began number {one.number} of group {one.group}."
    return _blame(late, ranks, why, exactly=True)


def _missing(ranks: list[Snapshot]) -> set[int]:
    return set(range(max((rank.count for rank in ranks), default=0))) - {rank.index for rank in ranks}


def _overview(processes: list[Snapshot]) -> str:
    """Idle processes are mentioned only if all are idle."""
    found = groups(processes, exactly=False)
    return _said([group for group in found if not group[1].endswith(" idle")] or found[::-1])


def holds_up_a_collective(processes: list[Snapshot]) -> bool:
    return any(_waits_for_ranks(process) and not process.moved for process in processes)


def judge(processes: list[Snapshot], *, overdue: bool) -> Verdict:
    """`overdue`: a time limit has passed, so whatever is at work is too slow, even if it moves."""
    if not processes:
        return Verdict("no process of the job could be found.")
    if stopped := [process for process in processes if process.stopped]:
        return _blame(stopped, processes)
    ranks = [process for process in processes if process.role == RANK]
    ranks_move = any(rank.moved for rank in ranks)
    suspects = [p for p in processes if _is_suspect(p, overdue) and (overdue or p.role != RANK or not ranks_move)]
    if overdue and (working := list(filter(_works, processes))) and all(process.moved for process in working):
        return Verdict(f"{_overview(processes)}. {ONLY_SLOW}")
    if suspects:
        suspects = [process for process in suspects if not process.moved] or suspects
        suspects = [p for p in suspects if p.blocked or frames.is_users(work_of(p))] or suspects
        return _blame(suspects, processes, ONLY_SLOW * suspects[0].moved)
    if missing := _missing(ranks):
        return Verdict(f"{_numbered(RANK, missing)} could not be found, while {_overview(ranks)}.")
    waiting = [rank for rank in ranks if _waits_for_ranks(rank)]
    if waiting and not ranks_move and not any(work_of(rank) and not _waits_for_ranks(rank) for rank in ranks):
        if verdict := _out_of_step(ranks, overdue):
            return verdict
        if len(waiting) == len(ranks):
            return Verdict(f"{_said(groups(ranks))}. No rank stands out, so suspect the network or a device.")
        if overdue:  # Gloo records no receive, so only the stacks show that nobody is left to send.
            return _blame([rank for rank in ranks if not _waits_for_ranks(rank)], ranks, exactly=True)
    if overdue and (waiters := [process for process in processes if frames.awaited(process)]):
        return _blame(waiters, processes)
    at_work = not overdue and any(process.moved for process in processes if process.role != CONTROLLER)
    return Verdict(f"{_overview(processes)}." + f" {AT_WORK}" * at_work)
