"""Tags what a job creates with the job's id, in a name or an environment variable, so that cleanup can find it.

Later versions of Relax read these tags, so a change to either format needs a new prefix or variable.
"""

import re
import secrets

OWNER_VARIABLE = "RELAX_OWNER"
RESULT_PREFIX = "relax-cleanup-v1 "  # Starts the log line in which the cleanup job lists what it found.
_OWNED_NAME = re.compile(r"relax-.+-job([0-9a-f]{8})-[0-9a-f]{6}")


def _job_id() -> str:
    import ray

    return str(ray.get_runtime_context().get_job_id())


def _cluster_id() -> str:
    from ray._private.worker import global_worker

    return str(global_worker.gcs_client.cluster_id.hex())


def owned_name(role: str) -> str:
    """A new name for a Serve app or placement group. Call it in the driver: replicas run under Serve's job."""
    return f"relax-{role}-job{_job_id()}-{secrets.token_hex(3)}"


def mark_of(job_id: str) -> str:
    """Job ids repeat from one cluster to the next, and clusters can share a machine."""
    return f"{_cluster_id()}:{job_id}"


def owner_environment() -> dict[str, str]:
    """Variables for each actor of this job, which the processes that it starts inherit. Call it in the driver.

    They must not go in the job's own runtime env: Serve's controller would inherit them, and it serves every tenant.
    """
    return {
        OWNER_VARIABLE: mark_of(_job_id()),
        # Ray and SGLang rename their processes, which would overwrite the environment that others can read.
        "SPT_NOENV": "1",
    }


def owner_of_name(name: str) -> str | None:
    """Returns the id of the job that made an `owned_name`, or None for any other name."""
    match = _OWNED_NAME.fullmatch(name)
    return match[1] if match else None


def owner_of_environment(environment: dict[str, str]) -> str | None:
    """Returns the id of the job that started a process, if that is a Relax job on the connected cluster."""
    cluster, _, job = environment.get(OWNER_VARIABLE, "").partition(":")
    return job if cluster == _cluster_id() else None
