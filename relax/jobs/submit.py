"""Submits one command as a job."""

import base64
import logging
import os
import secrets
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from relax.errors import RelaxError
from relax.jobs import cleanup, log_file, runtime_env
from relax.jobs.client import Cluster
from relax.masking import masked_settings

log = logging.getLogger(__name__)

# The key in a job's metadata that names the file its log is being copied to.
LOG_KEY = "relax_log"


def wants_to_wait() -> bool:
    return os.environ.get("RAY_NO_WAIT", "").lower() in ("", "0", "false", "no")


def _without_secrets(command: Sequence[str], variables: dict[str, str]) -> str:
    """Ray writes the command line into the job's log, so a word that holds a secret moves to `variables`."""
    words = [shlex.quote(word) for word in command]
    for index, masked in enumerate(masked_settings({"argv": list(command)})["argv"]):
        if masked != command[index]:
            # Encoded, since Ray would expand a $ in the value.
            variables[f"RELAX_ARGUMENT_{index}"] = base64.b64encode(os.fsencode(command[index])).decode()
            words[index] = f'"$(printf %s "$RELAX_ARGUMENT_{index}" | base64 -d)"'
    return " ".join(words)


def submit_job(
    cluster: Cluster,
    command: Sequence[str],
    *,
    name: str,
    wait: bool,
    working_dir: str | None = None,
    forward: Sequence[str] = (),
) -> int:
    """Prints the job's id and the path of its log. Returns the job's exit status, or 0 if not waiting for it."""
    cluster.check_versions()
    environment = runtime_env.build(
        cluster.nodes(), local=cluster.is_local, new_launch=False, working_dir=working_dir, named=forward
    )
    entrypoint = _without_secrets(command, environment["env_vars"])
    if cluster.is_local and "working_dir" not in environment:
        # Resolve relative paths from the current directory, not from where the cluster was started.
        entrypoint = f"cd {shlex.quote(str(Path.cwd()))} && {entrypoint}"
    cleanup.clean_if_needed(cluster)

    file = log_file.create(name)
    job_id = f"{log_file.slug(name)}-{secrets.token_hex(4)}"
    try:
        cluster.submit(job_id, entrypoint, environment, {LOG_KEY: str(file)})
    except RelaxError:
        file.unlink()
        raise
    try:
        log_file.announce(job_id, file)
        if not wait:
            log_file.copy_in_background(cluster, job_id, file)
            return 0
        job = log_file.copy_log(cluster, job_id, file, echo=sys.stdout.buffer)
    except (KeyboardInterrupt, BrokenPipeError):
        log_file.copy_in_background(cluster, job_id, file)
        log.warning("The job goes on. To end it: relax stop --address %s %s", cluster.address, job_id)
        raise
    log.info("Job %s %s.%s", job_id, job.status.lower(), f" For the cause: relax triage {file}" if job.failed else "")
    return job.exit_status
