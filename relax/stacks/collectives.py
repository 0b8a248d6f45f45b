"""Reads torch's flight recorder, and compares the ranks' records.

By default torch keeps the latest 2,000 operations, for gloo and for NCCL apart. Gloo's lack sends and receives, and
the members of each group.
"""

import json
import re
import sys
from collections import defaultdict
from typing import Any

from relax.stacks.snapshot import Collective, Snapshot

# In the others, ranks may give tensors of different sizes.
_SAME_INPUTS = ("all-reduce", "reduce-scatter")


def operation_of(name: str) -> str:
    """`nccl:_all_gather_base` and `gloo:allgather_into_tensor_coalesced` are both `all-gather`."""
    name = re.sub(
        r"_(?:base|coalesced|oop|into_tensor|single|tensor)", "", name.split(" ")[0].rpartition(":")[2]
    ).strip("_")
    return re.sub(r"^all(?=[gr])", "all-", name.replace("_", "-"))


def collectives_of(entries: list[dict[str, Any]], members: dict[str, list[int]]) -> list[Collective]:
    """The unfinished entries of a dump, and each group's latest. `members` has each group's ranks, by its name."""
    unfinished, latest = [], {}
    for entry in entries:
        name, profiled = entry["process_group"][0], entry["profiling_name"]
        collective = Collective(
            group=f"{name} ({profiled.partition(':')[0]})",
            ranks=members.get(name, []),
            number=0 if entry["is_p2p"] else entry["collective_seq_id"],
            operation=operation_of(profiled),
            inputs=", ".join(map("{} {}".format, entry["input_dtypes"], entry["input_sizes"])),
            finished=entry["retired"] or entry["state"] == "completed",
        )
        if collective.number:
            latest[collective.group] = collective
        if not collective.finished:
            unfinished.append(collective)
    return unfinished + [collective for collective in latest.values() if collective.finished]


def recorded_collectives() -> list[Collective]:
    """Of this process. It imports nothing, since the thread that is stuck may hold the import lock."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and hasattr(dist, "is_initialized") and dist.is_initialized()):
        return []
    native, world = sys.modules["torch"]._C._distributed_c10d, dist.distributed_c10d._world
    members = {name: sorted(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}
    dumps = [
        getattr(native, name) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json") if hasattr(native, name)
    ]
    return collectives_of([entry for dump in dumps for entry in json.loads(dump()).get("entries", [])], members)


def pending(process: Snapshot) -> Collective | None:
    """The oldest operation that the rank has begun and not finished."""
    return next((collective for collective in process.collectives if not collective.finished), None)


def _by_group(ranks: list[Snapshot]) -> dict[tuple[str, int], dict[int, Collective]]:
    """For each unfinished collective, by its group and number: what each rank that is in it has called."""
    found: dict[tuple[str, int], dict[int, Collective]] = defaultdict(dict)
    for rank in ranks:
        for collective in rank.collectives:
            if collective.number and not collective.finished:
                found[collective.group, collective.number][rank.index] = collective
    return dict(sorted(found.items()))


def mismatch(ranks: list[Snapshot]) -> list[dict[int, Collective]]:
    """The sides of the first collective that the ranks disagree on, the smallest first. Empty if there is none."""
    for callers in _by_group(ranks).values():
        sides: dict[tuple[str, str], dict[int, Collective]] = defaultdict(dict)
        for index, collective in callers.items():
            inputs = collective.inputs if collective.operation in _SAME_INPUTS else ""
            sides[collective.operation, inputs][index] = collective
        if len(sides) > 1:
            return sorted(sides.values(), key=lambda side: (len(side), -min(side)))
    return []


def absent(ranks: list[Snapshot]) -> dict[int, Collective]:
    """The ranks that have not begun a collective that others are in, each with that collective."""
    begun: dict[tuple[int, str], int] = defaultdict(int)
    for rank in ranks:
        for collective in rank.collectives:
            begun[rank.index, collective.group] = max(begun[rank.index, collective.group], collective.number)
    known, found = {rank.index for rank in ranks if rank.collectives}, dict[int, Collective]()
    for (group, number), callers in _by_group(ranks).items():
        collective = next(iter(callers.values()))
        found = {
            index: collective for index in collective.ranks if index in known and begun[index, group] < number
        } | found
    return found
