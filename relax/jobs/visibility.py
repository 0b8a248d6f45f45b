"""Checks that the nodes of a job see the same files, before anything slow starts."""

import os
import secrets
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from relax.errors import RelaxError, UsageError

TIMEOUT = 180


def refuse_transient_run_dir(run_dir: Path) -> None:
    """Ray deletes its copy of an uploaded working directory, and with it any run that was written there."""
    path = Path(run_dir).resolve()
    if any(parent.parts[-2:] == ("runtime_resources", "working_dir_files") for parent in path.parents):
        raise UsageError(
            f"the run directory {path} is inside Ray's uploaded copy of the working directory, which is deleted after "
            "the job. Give --run-dir an absolute path on storage that every node shares."
        )


def _inspector() -> Callable[[dict[str, str], str], list[str]]:
    # Ray sends a nested function by value, so this works on a node that cannot import Relax.
    def inspect(readable: dict[str, str], marker: str) -> list[str]:
        problems = [
            f"cannot {'read' if Path(path).exists() else 'see'} {label} at {path}"
            for label, path in readable.items()
            if not os.access(path, os.R_OK)
        ]
        run_dir = Path(marker).parent
        for _ in range(20):  # A network file system takes a moment to show another host's new file.
            if run_dir.is_dir() and Path(marker) in run_dir.iterdir():
                writable = os.access(run_dir, os.W_OK)
                return problems if writable else [*problems, f"cannot write to the run directory at {run_dir}"]
            time.sleep(0.25)
        return [*problems, f"cannot see the run directory at {run_dir}"]

    return inspect


def verify_paths(node_ids: Iterable[str], readable: dict[str, str], run_dir: Path) -> None:
    """Raises unless each node can read each path of `readable` (label: path), and shares this `run_dir`."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = ray.get_runtime_context().get_node_id()
    others = sorted(set(node_ids) - {here})
    problems = [
        f"this node cannot see {label} at {path}" for label, path in readable.items() if not os.access(path, os.R_OK)
    ]
    if others and not problems:
        ips = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        inspect = ray.remote(num_cpus=0, max_calls=1)(_inspector())
        # A folder of the same name on a node's own disk is not shared, so look for a file that only we can have made.
        marker = Path(run_dir).absolute() / f".visible-{secrets.token_hex(4)}"
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        try:
            refs = {}
            for node in others:
                on_node = inspect.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
                refs[node] = on_node.remote(readable, str(marker))
            for node, ref in refs.items():
                try:
                    problems += [f"node {ips[node]} {problem}" for problem in ray.get(ref, timeout=TIMEOUT)]
                except ray.exceptions.GetTimeoutError:
                    raise RelaxError(f"node {ips[node]} took over {TIMEOUT} s to look at the job's files.") from None
        finally:
            marker.unlink(missing_ok=True)
    if problems:
        raise UsageError(f"{'; '.join(problems)}. Put them on storage that every node mounts at the same path.")
