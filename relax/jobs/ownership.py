"""Marks on what a job creates, from which cleanup can tell whose it is.

The marks are read by later versions of Relax, so a change to either form needs a new prefix or variable.
"""

import re
import secrets

OWNER_VARIABLE = "RELAX_OWNER"
_OWNED_NAME = re.compile(r"relax-.+-job([0-9a-f]{8})-[0-9a-f]{6}")


def _job() -> str:
    import ray

    return str(ray.get_runtime_context().get_job_id())


def _cluster() -> str:
    from ray._private.worker import global_worker

    return str(global_worker.gcs_client.cluster_id.hex())


def owned_name(role: str) -> str:
    """A new name for a Serve app or placement group. Call it in the driver: replicas run under Serve's job."""
    return f"relax-{role}-job{_job()}-{secrets.token_hex(3)}"


def owner_environment() -> dict[str, str]:
    """Variables for each actor of this job, which the processes that it starts inherit. Call it in the driver.

    They must not go in the job's own runtime env: Serve's controller would inherit them, and it serves every tenant.
    """
    return {
        # Job ids repeat from one cluster to the next, and clusters can share a machine.
        OWNER_VARIABLE: f"{_cluster()}:{_job()}",
        # Ray and SGLang rename their processes, which would overwrite the environment that others can read.
        "SPT_NOENV": "1",
    }


def owner_of_name(name: str) -> str | None:
    """The id of the job behind an `owned_name`; None for anyone else's name."""
    match = _OWNED_NAME.fullmatch(name)
    return match[1] if match else None


def owner_of_environment(environment: dict[str, str]) -> str | None:
    """The id of the job behind a process, if it is one of ours on the cluster that we are connected to."""
    cluster, _, job = environment.get(OWNER_VARIABLE, "").partition(":")
    return job if cluster == _cluster() else None
