"""Gathers a job's stacks from every node: for its controller, or as a short job of its own for `relax stacks`."""

import json
import logging
import os
import secrets
import sys
import time
from collections.abc import Collection

from pydantic import TypeAdapter

from relax.jobs import ownership
from relax.jobs.cleanup import run_own_job
from relax.jobs.client import Cluster, JobState
from relax.stacks.listener import key_of
from relax.stacks.probe import watch_this_node
from relax.stacks.snapshot import Snapshot

logger = logging.getLogger(__name__)

RESULT_PREFIX = "relax-stacks-v1 "
# Besides the watching itself. A node has to start a worker first.
NODE_SECONDS = 60

Gathered = tuple[list[Snapshot], list[str]]
"""The processes, and the nodes that did not answer."""
Part = tuple[str, Collection[str]]
"""One engine, by its name and the ids of its nodes."""


def submission_id() -> str | None:
    """Of the Ray job that this process is part of, if it was submitted."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    return (config.get("metadata") or {}).get("job_submission_id")


def key_on_ray() -> str:
    """In the driver, and in each of its actors."""
    return key_of(os.environ[ownership.OWNER_VARIABLE])


def key_in_process() -> str:
    return key_of(submission_id() or secrets.token_hex(8))


def watch_nodes(keys: Collection[str], seconds: float, only: Part | None = None) -> Gathered:
    """Call it in a driver."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    who, wanted = only or (None, nodes)
    nodes = {node: ip for node, ip in nodes.items() if node in wanted}
    here = nodes.pop(ray.get_runtime_context().get_node_id(), None)
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(watch_this_node)
    asked = {
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(keys, ip, seconds, who): ip
        for node, ip in nodes.items()
    }
    deadline = time.monotonic() + seconds + NODE_SECONDS
    found, silent = watch_this_node(keys, here, seconds, who) if here else [], []
    for answer, ip in asked.items():
        try:
            found += ray.get(answer, timeout=max(deadline - time.monotonic(), 0.1))
        except ray.exceptions.RayError:
            ray.cancel(answer, force=True)
            silent.append(ip)
    # Nodes on one machine may see the same processes.
    return list({(process.name, process.pid): process for process in found}.values()), silent


def warn_of_silence(gathered: Gathered) -> list[Snapshot]:
    processes, silent = gathered
    if silent:
        logger.warning("warning: these nodes sent no stacks in %d s: %s", NODE_SECONDS, ", ".join(silent))
    return processes


def watch_job(cluster: Cluster, job: JobState, seconds: float) -> list[Snapshot]:
    """Works from any host that can submit, and needs nothing of the job's controller."""
    arguments = [str(seconds), key_of(job.id), *filter(None, [job.driver_id])]
    result, _ = run_own_job(cluster, "stacks", ["relax.jobs.stacks", *arguments], "stacks", RESULT_PREFIX, seconds)
    return warn_of_silence(TypeAdapter(Gathered).validate_json(result))


def main(seconds: str, key: str, driver_id: str | None = None) -> None:
    import ray

    ray.init("auto", log_to_driver=False, logging_level=logging.WARNING)
    keys = [key, key_of(ownership.mark_of(driver_id))] if driver_id else [key]
    result = TypeAdapter(Gathered).dump_json(watch_nodes(keys, float(seconds)))
    print(f"\n{RESULT_PREFIX}{result.decode()}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
