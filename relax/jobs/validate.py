"""Submits a run script until its job trains, or until trying again cannot help."""

import contextlib
import dataclasses
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from relax.errors import RelaxError
from relax.jobs import cleanup, head, launch, local, log_file, processes
from relax.jobs.client import GRACE_VARIABLE, Cluster, JobState
from relax.jobs.log_stream import POLL_SECONDS, raw_log
from relax.jobs.submit import LOG_KEY
from relax.logs.triage import Diagnosis, Triager

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Attempt:
    attempt: int
    job_id: str | None = None
    log: str | None = None
    step: int | None = None  # The last one reached.
    failure: Diagnosis | None = None

    def report(self) -> str:
        """One line of JSON: the fields of `relax triage --json`, plus the attempt, job id, log path and step."""
        place = {"attempt": self.attempt, "job_id": self.job_id, "log": self.log, "step": self.step}
        return json.dumps(place | {"ok": self.failure is None} | (self.failure or Diagnosis("none")).as_dict())


@dataclasses.dataclass(frozen=True)
class Validation:
    command: Sequence[str]  # The run script and its arguments.
    until_step: int
    stall_after: float
    attempts: int
    fix: str | None

    def run(self, address: str | None) -> None:
        """Returns once an attempt has reached the step, and raises if none did."""
        launch.check_script(self.command[0])
        history: list[Diagnosis] = []
        with _cluster(address) as cluster:
            for number in range(1, self.attempts + 1):
                attempt = self._attempt(cluster, number)
                print(attempt.report(), flush=True)
                if (failure := attempt.failure) is None:
                    log.info("Validated: the job reached step %d, and was stopped.", attempt.step)
                    return
                log.info("Attempt %d failed: %s\n  %s\n  %s", number, failure.cause, failure.line or "", failure.advice)
                repeated = any(failure.cause == earlier.cause for earlier in history)
                history.append(failure)
                if number < self.attempts and (obstacle := self._prepare_retry(attempt, failure, repeated)):
                    raise RelaxError(f"gave up after attempt {number} ({failure.cause}): {obstacle}.")
        causes = ", ".join(failure.cause for failure in history)
        raise RelaxError(f"gave up after {len(history)} failed attempts in a row: {causes}.")

    def _prepare_retry(self, attempt: Attempt, failure: Diagnosis, repeated: bool) -> str | None:
        """Runs the --fix command if needed. Returns the reason to give up, or None to try again."""
        # A transient cause gets one plain retry before the user's command is asked to change anything.
        if failure.retryable and not (repeated and self.fix):
            return None
        if not self.fix:
            return "the same job would fail the same way, and no --fix command was given"
        log.info("Running the --fix command.")
        fixing = subprocess.run(self.fix, shell=True, input=attempt.report() + "\n", text=True, stdout=sys.stderr)
        return f"the --fix command exited with status {fixing.returncode}" if fixing.returncode else None

    def _attempt(self, cluster: Cluster, number: int) -> Attempt:
        attempt = Attempt(number)
        with tempfile.TemporaryFile() as output:
            # The grace period is short because a validation job's checkpoint is not worth waiting for.
            with processes.variables({"RAY_NO_WAIT": "1", GRACE_VARIABLE: "3"}):
                launched = launch.Launch(cluster, self.command, "ray-job", output)
            try:
                # A script may submit a preparation job, and wait for it, before the training job.
                for job in launched.new_jobs(self.stall_after):
                    if self._watch(cluster, job, launched.name, attempt):
                        break
            finally:
                launched.end_script()
                for job in launched.jobs():
                    cluster.stop(job.id)
            if attempt.job_id is None:
                output.seek(0)
                self._explain_script(launched, output.read(), attempt)
        return attempt

    def _watch(self, cluster: Cluster, job: JobState, name: str, attempt: Attempt) -> bool:
        """Fills in `attempt`. Returns False if the job succeeded without reaching the step."""
        attempt.job_id, attempt.step, attempt.failure = job.id, None, None
        attempt.log = job.metadata.get(LOG_KEY)
        if attempt.log is None:
            attempt.log = str(log_file.create(name))
            log_file.copy_in_background(cluster, job.id, Path(attempt.log))
        log.info("Attempt %d: watching job %s. Its log: %s", attempt.attempt, job.id, attempt.log)
        triager = Triager()
        progressed = time.monotonic()
        for chunk in raw_log(cluster, job.id, follow=True):
            triager.feed(chunk)
            if (step := triager.step) is not None and step != attempt.step:
                attempt.step, progressed = step, time.monotonic()
                if step >= self.until_step:
                    return True
            if (waited := time.monotonic() - progressed) > self.stall_after:
                attempt.failure = triager.diagnosis(stalled_for=waited)
                return True
        job = cluster.job(job.id)
        if job.failed:
            triager.feed(log_file.failure_line(job))
            attempt.failure = triager.diagnosis(failed=True)
        elif job.status == "STOPPED":
            raise RelaxError(f"job {job.id} was stopped by someone else, so it is not submitted again.")
        else:
            advice = f"The job ended well, but before step {self.until_step}. Raise NUM_ROLLOUT or lower --until-step."
            attempt.failure = Diagnosis("unknown", advice=advice)
        return job.failed

    def _explain_script(self, launched: launch.Launch, output: bytes, attempt: Attempt) -> None:
        file = log_file.create(launched.name)
        file.write_bytes(output)
        triager = Triager()
        triager.feed(output)
        failure = triager.diagnosis(failed=True)
        advice = f"The run script submitted no job (exit status {launched.script.returncode}); its output is in {file}."
        if failure.cause != "unknown":
            advice += f" {failure.advice}"
        attempt.log, attempt.failure = str(file), dataclasses.replace(failure, advice=advice)


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[Cluster]:
    """Yields the named cluster, else the one on this machine, else a new one that is taken down afterwards."""
    started = False
    try:
        cluster = Cluster(address)
    except head.Unreachable:
        if address or os.environ.get("RAY_ADDRESS"):
            raise
        address, started = local.up()
        cluster = Cluster(address)
    try:
        yield cluster
    finally:
        if started:
            time.sleep(4 * POLL_SECONDS)  # The copy of the last log is still being finished.
            local.down()
        else:
            cleanup.clean_if_needed(cluster)
