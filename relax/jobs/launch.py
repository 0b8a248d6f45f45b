"""Runs a run script against a cluster, and keeps track of the jobs that it submits."""

import contextlib
import json
import math
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import psutil

import relax
from relax.errors import UsageError
from relax.jobs import cleanup, log_file, processes, runtime_env
from relax.jobs.client import Cluster, JobState
from relax.jobs.head import Unreachable
from relax.jobs.submit import LOG_KEY


def check_script(script: str) -> None:
    if not os.access(script, os.R_OK) or Path(script).is_dir():
        raise UsageError(f"cannot read the run script {script}.")


def capture_only(command: Sequence[str]) -> int:
    """Runs the script without a cluster, for RELAX_CAPTURE_COMMAND. It sources local.sh, which then starts nothing."""
    check_script(command[0])
    with processes.variables({"RELAX_ENTRYPOINT_MODE": None, "PATH": processes.path_with_our_python()}):
        return processes.shell_status(subprocess.call(["bash", *command], close_fds=False))


def script_variables(cluster: Cluster, mode: str) -> dict[str, str]:
    """Prepares the cluster for a run script, and returns the variables that it expects its entrypoint to set."""
    cluster.check_versions()
    environment = runtime_env.build(cluster.nodes(), local=cluster.is_local, new_launch=True)
    cleanup.clean_if_needed(cluster)
    model_configs = Path(relax.__file__).parents[1] / "scripts" / "models"
    return cluster.variables() | {
        "RELAX_ENTRYPOINT_MODE": mode,
        "MODEL_CONFIG_DIR": os.environ.get("MODEL_CONFIG_DIR") or str(model_configs),
        "MASTER_ADDR": environment["env_vars"]["MASTER_ADDR"],
        "RUNTIME_ENV_JSON": json.dumps(environment),
    }


class Launch:
    """One run of a run script."""

    def __init__(self, cluster: Cluster, command: Sequence[str], mode: str, output: BinaryIO | None = None) -> None:
        variables = script_variables(cluster, mode)
        environment = os.environ | variables | {"PATH": processes.path_with_our_python()}
        environment.pop("RAY_API_SERVER_ADDRESS", None)  # It would override RAY_ADDRESS.
        self.cluster = cluster
        self.name = Path(command[0]).stem.removeprefix("run-")
        self._id = json.loads(variables["RUNTIME_ENV_JSON"])["env_vars"][runtime_env.LAUNCH_VARIABLE]
        # File descriptors stay open because the script may be a process substitution, such as <(echo sleep 10d).
        self.script = subprocess.Popen(
            ["bash", *command], env=environment, close_fds=False, stdout=output, stderr=output
        )

    def jobs(self) -> list[JobState]:
        """The jobs that the script has submitted so far, oldest first."""
        return [job for job in self.cluster.jobs() if job.variables.get(runtime_env.LAUNCH_VARIABLE) == self._id]

    def new_jobs(self, timeout: float = math.inf) -> Iterator[JobState]:
        """Yields each job as it appears, until the script ends or has submitted nothing for `timeout` seconds."""
        seen = set()
        began = time.monotonic()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):  # A script may run for days, so polling backs off.
                self.script.wait(min(1 + (time.monotonic() - began) / 30, 60))
            running = self.script.poll() is None
            with contextlib.suppress(*([Unreachable] if running else [])):
                for job in self.jobs():
                    if job.id not in seen:
                        seen.add(job.id)
                        yield job
                        began = time.monotonic()
            if not running or time.monotonic() - began > timeout:
                return

    def end_script(self) -> None:
        if self.script.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                script = psutil.Process(self.script.pid)
                processes.kill([script, *script.children(recursive=True)])
            self.script.wait()


def run_script(cluster: Cluster, command: Sequence[str], *, mode: str, wait: bool) -> int:
    """Returns the exit status of the script's last job if `wait` is set and that job failed, else the script's."""
    launch = Launch(cluster, command, mode)
    last = None
    copiers = []
    try:
        for last in launch.new_jobs():
            if LOG_KEY not in last.metadata:  # It was submitted with `ray job submit`, which saves no log file.
                file = log_file.create(launch.name)
                log_file.announce(last.id, file)
                copiers.append(log_file.copy_in_background(cluster, last.id, file))
    except KeyboardInterrupt:
        with contextlib.suppress(subprocess.TimeoutExpired):
            launch.script.wait(5)  # The script got Ctrl-C too, and is saying how to stop its job.
        raise
    finally:
        launch.end_script()
    status = processes.shell_status(launch.script.returncode)
    if not wait or last is None:
        return status
    for copier in copiers:
        copier.wait()
    # The script's own status is not enough: `ray job submit ... | tee` succeeds whatever the job did.
    return cluster.wait(last.id, math.inf).exit_status or status
