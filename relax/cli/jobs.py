"""`relax submit`, `status`, `stop`, `cleanup` and `validate`."""

import argparse
import dataclasses
import json
import logging
import os
import time
from pathlib import Path

from relax.config.flags import Parser
from relax.errors import RelaxError, UsageError
from relax.jobs import launch, processes
from relax.jobs.cleanup import clean, clean_if_needed, is_sweep
from relax.jobs.client import Cluster
from relax.jobs.submit import submit_job, wants_to_wait
from relax.jobs.validate import Validation

log = logging.getLogger(__name__)

TRAIN = ["python3", "-m", "relax", "train"]


def _parser(name: str, description: str, *examples: str) -> argparse.ArgumentParser:
    parser = Parser(f"relax {name}", description, "\n".join(examples))
    parser.add_argument(
        "--address", help="the head's HOST[:PORT] or the dashboard's URL (default: RAY_ADDRESS, else this machine)"
    )
    return parser


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def submit(arguments: list[str]) -> int:
    parser = _parser(
        "submit",
        "Clean up, submit a job and follow it. Prints JOB_ID=<id>, the path of its log, then the log. "
        "The exit status is the job's.",
        "relax submit --working-dir . configs/quickstart.yaml --run-dir /shared/runs/first",
        "relax submit --no-wait -- python3 -m relax.entrypoints.train --hf-checkpoint /models/qwen3-4B ...",
        "relax submit --address 10.0.0.5 --script scripts/training/text/run-smollm2-135M-cpu.sh --lr 1e-5",
    )
    parser.add_argument("--name", help="the start of the job's id and of its log's name")
    parser.add_argument("--no-wait", action="store_true", help="return once submitted, as RAY_NO_WAIT=1 does")
    parser.add_argument("--working-dir", metavar="DIR", help="upload this folder and run in it (default: WORKING_DIR)")
    parser.add_argument("--env", action="append", default=[], metavar="NAME", help="forward this variable too")
    parser.add_argument("--script", action="store_true", help="WHAT is a run script: run it here, to do the submitting")
    parser.add_argument("what", nargs=argparse.REMAINDER, metavar="WHAT", help="CONFIG.yaml [FLAGS], or -- COMMAND")
    options = parser.parse_args(arguments)
    literal = options.what[:1] == ["--"]
    command = options.what[1:] if literal else options.what
    if not command:
        raise UsageError("nothing to submit. Give CONFIG.yaml [FLAGS], -- COMMAND, or --script RUN_SCRIPT.")
    is_script = options.script or (not literal and command[0].endswith(".sh"))
    name = options.name or "job"
    if not is_script and (command[0].endswith((".yaml", ".yml")) or command[0].startswith("--")):
        name = options.name or ("train" if command[0].startswith("--") else Path(command[0]).stem)
        command = [*TRAIN, *command]
    capture = os.environ.get("RELAX_CAPTURE_COMMAND")
    if capture and not is_script:
        Path(capture).write_text(json.dumps(command))
        return 0
    if capture:
        return launch.capture_only(command)
    wait = wants_to_wait() and not options.no_wait
    if not is_script:
        cluster = Cluster(options.address)
        return submit_job(cluster, command, name=name, wait=wait, working_dir=options.working_dir, forward=options.env)
    launch.check_script(command[0])
    processes.exit_on_sigterm()
    for_script = {
        "RAY_NO_WAIT": None if wait else "1",
        "WORKING_DIR": options.working_dir or os.environ.get("WORKING_DIR"),
        "RELAX_FORWARD_ENV": ",".join([os.environ.get("RELAX_FORWARD_ENV", ""), *options.env]),
    }
    with processes.variables(for_script):
        return launch.run_script(Cluster(options.address), command, mode="ray-job", wait=wait)


def status(arguments: list[str]) -> int:
    parser = _parser(
        "status",
        "Show a cluster's nodes and jobs, or one job. The exit status is 1 if that job failed.",
        "relax status --address 10.0.0.5",
        'relax status "$JOB_ID" --json',
    )
    parser.add_argument("job", nargs="?", metavar="JOB_ID")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)
    cluster = Cluster(options.address)
    jobs = [cluster.job(options.job)] if options.job else [job for job in cluster.jobs() if not is_sweep(job)]
    nodes = [] if options.job else cluster.nodes()
    fields = ("id", "status", "exit_code", "message", "entrypoint", "started", "finished")
    rows = [{field: getattr(job, field) for field in fields} for job in jobs]
    if options.json:
        whole = {"address": cluster.address, "nodes": [dataclasses.asdict(node) for node in nodes], "jobs": rows}
        print(json.dumps(rows[0] if options.job else whole))
    elif options.job:
        print(f"{jobs[0].id} {jobs[0].status}\n{jobs[0].entrypoint}\n{jobs[0].message}".strip())
    else:
        print(f"Cluster {cluster.address}, dashboard {cluster.url}")
        for node in nodes:
            role = "head" if node.is_head else "worker"
            print(f"  {role:8}{node.ip:17}{node.cpus:4g} CPUs {node.gpus:3g} GPUs  {node.name}")
        print("Jobs" if jobs else "No jobs")
        for job in jobs:
            print(f"  {job.status:11}{time.strftime('%Y-%m-%d %H:%M', time.localtime(job.started))}  {job.id}")
    return int(bool(options.job) and jobs[0].failed)


def stop(arguments: list[str]) -> int:
    parser = _parser("stop", "Stop a job, wait until it has ended, and clean up after it.", 'relax stop "$JOB_ID"')
    parser.add_argument("job", metavar="JOB_ID")
    options = parser.parse_args(arguments)
    cluster = Cluster(options.address)
    print(options.job, cluster.stop(options.job).status, flush=True)
    clean_if_needed(cluster)
    return 0


def cleanup(arguments: list[str]) -> int:
    parser = _parser(
        "cleanup",
        "Remove the Serve apps, placement groups and processes that ended Relax jobs left, on every node. "
        "Running jobs, and whatever Relax did not create, are never touched.",
        "relax cleanup --dry-run",
        "relax cleanup --address 10.0.0.5",
    )
    parser.add_argument("--dry-run", action="store_true", help="list them and remove nothing")
    options = parser.parse_args(arguments)
    leftovers = clean(Cluster(options.address), dry_run=options.dry_run)
    for leftover in leftovers:
        print("would remove" if options.dry_run else "removed" if leftover.gone else "still there:", leftover)
    if not leftovers:
        log.info("Nothing to remove.")
    if not options.dry_run and not all(leftover.gone for leftover in leftovers):
        raise RelaxError("cleanup could not remove everything; see above.")
    return 0


def validate(arguments: list[str]) -> int:
    parser = _parser(
        "validate",
        "Submit a run script, and stop its job once it has shown that it trains. After a failure, name the cause "
        "and try again if that can help. Prints one JSON object an attempt. Arguments after -- go to the script.",
        "relax validate scripts/training/text/run-smollm2-135M-cpu.sh",
        "relax validate run.sh --address 10.0.0.5 --until-step 5 --fix ./mend.sh -- --lr 1e-6",
    )
    parser.add_argument("script", metavar="RUN_SCRIPT")
    parser.add_argument("--until-step", type=_positive, default=2, metavar="N", help="the step to reach (default: 2)")
    parser.add_argument("--fix", metavar="COMMAND", help="a shell command that gets the triage JSON on stdin")
    parser.add_argument("--attempts", type=_positive, default=3, metavar="N", help="give up after N (default: 3)")
    parser.add_argument(
        "--stall-after",
        type=_positive,
        default=1800,
        metavar="SECONDS",
        help="this long without a new step is a failure (default: 1800)",
    )
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    processes.exit_on_sigterm()
    command = [options.script, *arguments[split + 1 :]]
    Validation(command, options.until_step, options.stall_after, options.attempts, options.fix).run(options.address)
    return 0
