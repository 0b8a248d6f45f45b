"""The local copy of a job's log. Run as a module, this copies a log in the background until its job ends."""

import re
import subprocess
import sys
import time
from pathlib import Path
from typing import BinaryIO

from relax.errors import RelaxError, UsageError
from relax.jobs.client import Cluster, JobState
from relax.jobs.log_stream import raw_log
from relax.jobs.processes import python_module


def create(experiment: str) -> Path:
    """Creates a new, empty log/<EXPERIMENT>-<TIMESTAMP>.log."""
    stem = f"{slug(experiment)}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = Path("log").absolute()
    try:
        folder.mkdir(exist_ok=True)
        while True:
            try:
                (file := folder / f"{stem}.log").touch(exist_ok=False)
                return file
            except FileExistsError:
                stem += "+"
    except OSError as error:
        raise UsageError(f"cannot write the job's log in {folder}: {error.strerror}.") from None


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:60] or "job"


def announce(job_id: str, file: Path) -> None:
    sys.stdout.write(f"JOB_ID={job_id}\n{file}\n")  # One write, since a run script may be printing too.
    sys.stdout.flush()


def failure_line(job: JobState) -> bytes:
    """Ray's reason for a failure. It is the only explanation when a job is killed or never starts."""
    return f"Job '{job.id}' failed: {job.message}\n".encode() if job.failed else b""


def copy_log(cluster: Cluster, job_id: str, file: Path, echo: BinaryIO | None = None) -> JobState:
    """Appends the part of the log that the file does not have yet, and follows it until the job ends."""
    with file.open("ab") as copy:

        def write(chunk: bytes) -> None:
            for stream in filter(None, (copy, echo)):
                stream.write(chunk)
                stream.flush()

        last = b"\n"
        for chunk in filter(None, raw_log(cluster, job_id, follow=True, skip=copy.tell())):
            write(last := chunk)
        job = cluster.job(job_id)
        write((b"" if last.endswith(b"\n") else b"\n") + failure_line(job))
    return job


def copy_in_background(cluster: Cluster, job_id: str, file: Path) -> subprocess.Popen[bytes]:
    # The child must not inherit our streams, or `$(ray-job.sh ...)` would block until the job ends.
    return subprocess.Popen(
        [*python_module(__name__), cluster.address, job_id, str(file)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _main(address: str, job_id: str, file: str) -> None:
    try:
        copy_log(Cluster(address), job_id, Path(file))
    except RelaxError as error:
        with Path(file).open("a") as copy:
            copy.write(f"\nrelax: this copy of the log is incomplete: {error}\n")


if __name__ == "__main__":
    _main(*sys.argv[1:])
