"""`relax stacks`."""

import argparse
import json
import logging
import math
import os
import socket
from pathlib import Path

from relax.config.flags import Parser
from relax.errors import RelaxError, UsageError
from relax.jobs.client import Cluster
from relax.jobs.stacks import watch_job
from relax.record import Run
from relax.stacks import report
from relax.stacks.culprit import judge
from relax.stacks.probe import watch_this_node
from relax.stacks.snapshot import Snapshot

logger = logging.getLogger(__name__)

LONGEST_WATCH = 3600


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= LONGEST_WATCH:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 1 to {LONGEST_WATCH}")
    return seconds


def _of_job(job_id: str, address: str | None, seconds: float) -> list[Snapshot]:
    cluster = Cluster(address)
    if (job := cluster.job(job_id)).ended:
        raise UsageError(f"job {job_id} has ended ({job.status}), so it has no stacks. Try `relax triage {job_id}`.")
    logger.info("Watching job %s for %g s.", job_id, seconds)
    return watch_job(cluster, job, seconds)


def _of_run(path: str, address: str | None, seconds: float) -> list[Snapshot]:
    run = Run.open(path)
    if (status := run.status) != "running":
        raise UsageError(f"{path} is not running, so it has no stacks: its status is {status}.")
    controller = next((e for e in run.events()[::-1] if e["kind"] in ("start", "controller_started")), {})
    if not isinstance(controller.get("mark"), str):
        return []
    if controller.get("one_machine") and controller.get("host") == socket.gethostname():
        logger.info("Watching %s for %g s.", path, seconds)
        return watch_this_node([controller["mark"]], controller["host"], seconds)
    if not controller.get("job"):
        raise UsageError(f"{path} runs on {controller.get('host')} alone. Give this command there.")
    return _of_job(str(controller["job"]), address, seconds)


def stacks(argv: list[str]) -> int:
    parser = Parser(
        "relax stacks",
        "Watches a live job for some seconds, shows where each rank and engine is, and names the one that holds up "
        "the others. It pauses and ends nothing. The exit status is 1 if there is a culprit.",
        'relax stacks "$JOB_ID"\nrelax stacks runs/mine --seconds 60 --json',
    )
    parser.add_argument("job", metavar="JOB", help="a job id, or the directory of a live run")
    parser.add_argument("--address", help="the job's cluster (default: RAY_ADDRESS, else this machine's)")
    parser.add_argument("--seconds", type=_seconds, default=10, metavar="N", help="how long to watch (default: 10)")
    parser.add_argument("--all", action="store_true", help="show every thread and task, and not only the one at work")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(argv)
    gather = _of_run if os.sep in options.job or Path(options.job).exists() else _of_job
    if not (processes := gather(options.job, options.address, options.seconds)):
        raise RelaxError(
            f"found no process of {options.job}. It may still be starting, be another user's, or run in another "
            "container. Only a run of this version of Relax, on Linux, can be asked."
        )
    verdict = judge(processes, overdue=False)
    if options.json:
        print(json.dumps(report.as_json(processes, verdict)))
    else:
        heading = "Culprit" if verdict.culprits else "No culprit"
        print(f"{report.as_text(processes, options.all)}\n\n{heading}: {verdict.summary}")
    return int(bool(verdict.culprits))
