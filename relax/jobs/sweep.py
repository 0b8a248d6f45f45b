"""The cleanup job. It runs on the cluster, removes what ended Relax jobs left, and prints what it found."""

import json
import logging
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relax.jobs import ownership, processes
from relax.liveness import is_alive

TIMEOUT_SECONDS = 60

Found = list[dict[str, Any]]


def _remove(kind: str, listing: Callable[[], list[str]], remove: Callable[[str], None], dry_run: bool) -> Found:
    names = left = listing()
    if not dry_run:
        for name in names:
            remove(name)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (left := listing()) and time.monotonic() < deadline:
            time.sleep(0.2)
    return [
        {"kind": kind, "name": name, "job": ownership.owner_of_name(name), "gone": name not in left} for name in names
    ]


def serve_apps(ended: set[str], dry_run: bool) -> Found:
    if not any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True)):
        return []  # Saves the two seconds that importing Serve takes.
    from ray import serve

    def listing() -> list[str]:
        return [name for name in serve.status().applications if ownership.owner_of_name(name) in ended]

    return _remove("Serve app", listing, lambda name: serve.delete(name, _blocking=False), dry_run)


def placement_groups(ended: set[str], dry_run: bool) -> Found:
    ids = {}

    def listing() -> list[str]:
        live = {row["name"]: key for key, row in ray.util.placement_group_table().items() if row["state"] != "REMOVED"}
        ids.update(live)
        return [name for name in live if ownership.owner_of_name(name) in ended]

    def remove(name: str) -> None:
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(ids[name])))

    return _remove("placement group", listing, remove, dry_run)


def processes_of_this_node(ended: set[str], dry_run: bool) -> Found:
    found: dict[psutil.Process, dict[str, Any]] = {}
    for _ in range(1 if dry_run else 3):  # One of them may start another just before it is killed.
        marked = []
        for process in psutil.process_iter(["environ", "name"]):
            job = ownership.owner_of_environment(process.info["environ"] or {})
            if job in ended:
                name = f"{process.pid} ({process.info['name']}) on {ray.util.get_node_ip_address()}"
                found[process] = {"kind": "process", "name": name, "job": job}
                marked.append(process)
        if not marked:
            break
        if not dry_run:
            processes.kill(marked)
    return [entry | {"gone": not is_alive(process)} for process, entry in found.items()]


def processes_of_every_node(ended: set[str], dry_run: bool) -> Found:
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(processes_of_this_node)
    refs = {
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            ended, dry_run
        ): node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != ray.get_runtime_context().get_node_id()
    }
    found = processes_of_this_node(ended, dry_run)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    for ref, ip in refs.items():
        try:
            found += ray.get(ref, timeout=max(deadline - time.monotonic(), 0.1))
        except ray.exceptions.RayError:
            found.append({"kind": "unchecked node", "name": ip, "job": None, "gone": False})
    # Nodes on one machine see the same processes.
    return list({entry["name"]: entry for entry in found}.values())


def main(dry_run: bool, known_to_have_ended: list[str]) -> None:
    ray.init("auto", log_to_driver=False, logging_level=logging.WARNING)
    ended = {job["JobID"] for job in ray._private.state.jobs() if job["IsDead"]} | set(known_to_have_ended)
    # Apps go first: Serve would restart a replica whose process we had killed.
    found = [
        entry for step in (serve_apps, placement_groups, processes_of_every_node) for entry in step(ended, dry_run)
    ]
    print(f"\n{ownership.RESULT_PREFIX}{json.dumps(found)}", flush=True)
    sys.exit(0 if dry_run or all(entry["gone"] for entry in found) else 1)


if __name__ == "__main__":
    main(sys.argv[1] == "list", sys.argv[2:])
