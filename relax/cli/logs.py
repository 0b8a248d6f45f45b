"""`relax logs` and `relax triage`. Imports are deferred, so that --help is fast and reading a file needs no Ray."""

import argparse
import json
import logging
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from relax.errors import UsageError

if TYPE_CHECKING:
    from relax.logs.triage import Diagnosis

logger = logging.getLogger(__name__)

LOGS_EXAMPLE = """\
  relax logs JOB_ID --follow
  relax logs train.log --errors --progress
  kubectl logs POD | relax logs - --drop 'Timer \\w+ (start|end)'"""
TRIAGE_EXAMPLE = """\
  relax triage JOB_ID
  relax triage train.log --json"""


def logs(argv: list[str]) -> int:
    parser = _parser("logs", "Print a job's log without the noise. No error is ever dropped as noise.", LOGS_EXAMPLE)
    parser.add_argument("-f", "--follow", action="store_true", help="go on as the log grows")
    parser.add_argument("--errors", action="store_true", help="only errors, with their whole tracebacks")
    parser.add_argument("--progress", action="store_true", help="only the line of each training step")
    for flag, text in (
        ("--grep", "only the lines that match; adds to --errors and --progress"),
        ("--keep", "also the lines that match, even if they are noise"),
        ("--drop", "treat the lines that match as noise"),
    ):
        parser.add_argument(flag, type=_pattern, action="append", default=[], metavar="REGEX", help=text)
    options = parser.parse_args(argv)

    from relax.logs.filter import View, filtered

    view = View(options.errors, options.progress, options.grep, options.keep, options.drop)
    for lines in filtered(_read(options.source, options.address, options.follow), view):
        if lines:
            _write("\n".join(lines))
    return 0


def triage(argv: list[str]) -> int:
    parser = _parser("triage", "Name the first cause of a job's failure. Exits 1 if there is one.", TRIAGE_EXAMPLE)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--stall-after",
        type=_seconds,
        default=120,
        metavar="SECONDS",
        help="wait this long for a running job's next step, then call it stalled (default 120; 0 does not wait)",
    )
    options = parser.parse_args(argv)

    from relax.logs.triage import triage as triage_log

    if _is_job(options.source):
        diagnosis = _triage_job(options.source, options.address, options.stall_after)
    else:
        diagnosis = triage_log(_read(options.source, None, False))
    _write(json.dumps(diagnosis.as_dict()) if options.json else diagnosis.describe())
    return int(diagnosis.cause != "none")


def _triage_job(job_id: str, address: str | None, stall_after: float) -> "Diagnosis":
    from relax.jobs.client import Cluster
    from relax.jobs.log_stream import raw_log
    from relax.logs.triage import Triager

    cluster = Cluster(address)
    state = cluster.job(job_id)
    triager, seen, stalled_for = Triager(), 0, None
    for chunk in raw_log(cluster, job_id, follow=False):
        triager.feed(chunk)
        seen += len(chunk)
    if not state.ended and stall_after:
        logger.info("The job is running. Waiting up to %.0f s for its next step (--stall-after).", stall_after)
        step, started = triager.step, time.monotonic()
        for chunk in raw_log(cluster, job_id, follow=True, skip=seen):
            triager.feed(chunk)
            if triager.step != step:
                break
            if (waited := time.monotonic() - started) >= stall_after:
                stalled_for = waited
                break
        else:
            state = cluster.job(job_id)
    if state.ended:
        triager.end(state.status, state.message)
    return triager.diagnosis(stalled_for=stalled_for)


def _is_job(source: str) -> bool:
    if source == "-" or Path(source).exists():
        return False
    if not re.fullmatch(r"[\w.:@=+-]+", source) or source.endswith((".log", ".txt", ".out", ".err", ".gz")):
        raise UsageError(f"there is no log file {source!r}.")
    return True


def _read(source: str, address: str | None, follow: bool) -> Iterator[bytes]:
    if _is_job(source):
        from relax.jobs.log_stream import job_log

        return job_log(address, source, follow=follow)
    from relax.logs.files import read_log

    return read_log(source, follow=follow)


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding or "utf-8", errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def _parser(command: str, description: str, example: str) -> argparse.ArgumentParser:
    # The other commands' Parser is not used, since it imports the settings, which takes a quarter of a second.
    parser = argparse.ArgumentParser(
        f"relax {command}",
        description=description,
        epilog=f"example:\n{example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("source", metavar="SOURCE", help="a job id, a file, or - for standard input")
    parser.add_argument("--address", help="the job's cluster (default: RAY_ADDRESS, else this machine's)")
    return parser


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)
