"""Removes what ended jobs left. Only a Ray driver can delete a Serve app or reach every node, so `sweep` does it."""

import contextlib
import dataclasses
import json
import logging
import secrets
import shlex
from pathlib import Path

import relax
from relax.errors import RelaxError
from relax.jobs import processes
from relax.jobs.client import Cluster, JobState
from relax.jobs.log_stream import raw_log
from relax.jobs.ownership import RESULT_PREFIX

log = logging.getLogger(__name__)

MODE_KEY = "relax_cleanup"
TIMEOUT_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Leftover:
    kind: str
    name: str
    job: str | None  # The id of the driver that made it.
    gone: bool

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + (f", of job {self.job}" if self.job else "")


def is_sweep(job: JobState) -> bool:
    """Whether it is one of our own short jobs, which clean up or gather stacks."""
    return MODE_KEY in job.metadata


def _ended_since_last_sweep(jobs: list[JobState]) -> list[str]:
    swept = [job.started for job in jobs if job.metadata.get(MODE_KEY) == "remove" and job.status == "SUCCEEDED"]
    since = max(swept, default=0)
    return [
        job.driver_id for job in jobs if job.driver_id and job.ended and job.finished >= since and not is_sweep(job)
    ]


def run_own_job(
    cluster: Cluster, name: str, command: list[str], mode: str, prefix: str, seconds: float = 0
) -> tuple[str, JobState]:
    """Runs one of our modules on the cluster. Returns what follows `prefix` in a line that it prints, and the job."""
    job_id = f"relax-{name}-{secrets.token_hex(4)}"
    # The cluster may have another version of Relax, or none.
    runtime_env: dict[str, object] = {"py_modules": [str(Path(relax.__file__).parent)], "excludes": ["__pycache__"]}
    if cluster.is_local:
        runtime_env["env_vars"] = {"PATH": processes.path_with_our_python("${PATH}")}
    cluster.submit(job_id, shlex.join(["python3", "-P", "-m", *command]), runtime_env, {MODE_KEY: mode})
    try:
        cluster.wait(job_id, TIMEOUT_SECONDS + seconds)
    finally:
        own = cluster.stop(job_id)
    lines = b"".join(raw_log(cluster, job_id, follow=False)).decode(errors="replace").split("\n")
    result = next((line for line in lines if line.startswith(prefix)), None)
    if result is None:
        raise RelaxError(f"{name} did not finish ({own.status}): {own.message} See `relax logs {job_id}`.")
    return result.removeprefix(prefix), own


def clean(cluster: Cluster, *, dry_run: bool = False) -> list[Leftover]:
    """Removes what our ended jobs left, or with `dry_run` only lists it."""
    jobs = cluster.jobs()
    if not any(job.driver_id and not is_sweep(job) for job in jobs):
        return []
    mode = "list" if dry_run else "remove"
    command = ["relax.jobs.sweep", mode, *_ended_since_last_sweep(jobs)[-1000:]]
    result, sweep = run_own_job(cluster, "cleanup", command, mode, RESULT_PREFIX)
    # Earlier sweeps would fill the list of jobs. Recent ones stay, since their callers may still be reading them.
    for job in jobs if not dry_run else []:
        if is_sweep(job) and job.ended and job.finished < sweep.started - 60:
            with contextlib.suppress(RelaxError):
                cluster.delete(job.id)
    return [Leftover(**entry) for entry in json.loads(result)]


def clean_if_needed(cluster: Cluster) -> None:
    """Cleans up if a job has ended since the last time. A failure is logged as a warning, not raised."""
    if not _ended_since_last_sweep(cluster.jobs()):
        return
    log.info("Cleaning up after ended jobs.")
    try:
        for leftover in clean(cluster):
            log.info("%s %s.", "Removed" if leftover.gone else "Could not remove", leftover)
    except RelaxError as error:
        log.warning("Going on, although %s", error)
