"""`relax migrate`."""

import sys
from collections.abc import Iterator
from pathlib import Path

from relax.cli.given_job import given_job
from relax.config.flags import Parser
from relax.config.writing import settings_file
from relax.preflight.script import Submission, is_script


def migrate(argv: list[str]) -> int:
    parser = Parser(
        "relax migrate",
        "Prints the job of a run script as a settings file, with a comment for whatever was translated or left out. "
        "It reads the scripts of slime, verl and Relax, and needs neither the model nor the data. The exit status is "
        "1 if something that changes the result could not be carried over.",
        "relax migrate my-run-script.sh > job.yaml\nrelax migrate my-run-script.sh --lr 2e-6 > job.yaml",
        usage="%(prog)s RUN_SCRIPT.sh [ITS ARGUMENTS] [FLAGS]",
    )
    if {"-h", "--help"} & set(argv):
        parser.parse_args(["--help"])
    if not (argv and is_script(argv[0])):
        parser.error("give a run script, whose name ends in .sh")
    script, here = Path(argv[0]).absolute(), Path.cwd()
    with given_job(argv, parser) as job:
        if job.settings is None:
            raise job.translation.obstacles.error()
        assert job.submission
        job.translation.remarks += [*job.to_port.values(), *_about_its_surroundings(job.submission, here)]
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        print(settings_file(job.settings, job.translation, script.name), end="")
    for note in job.to_port.values():
        print(f"relax: note: {note}.", file=sys.stderr)
    for message in job.translation.obstacles.messages:
        print(f"relax: not carried over: {message}", file=sys.stderr)
    return int(bool(job.translation.obstacles.messages))


def _about_its_surroundings(submission: Submission, here: Path) -> Iterator[str]:
    if names := ", ".join(submission.variables):
        yield f"the script gave its job these variables: {names}. `relax submit --env NAME` passes one on"
    if submission.folder != here:
        yield f"relative paths start from {submission.folder}"
