"""`relax scale`."""

import logging
from pathlib import Path

from relax.config.flags import Parser
from relax.errors import UsageError
from relax.record import Run
from relax.runtime.scaling import request_engines

logger = logging.getLogger(__name__)


def scale(argv: list[str]) -> int:
    parser = Parser(
        "relax scale",
        "Asks a live run for another number of engines. New ones get the current weights first, "
        "and those that leave finish their requests.",
        "relax scale runs/mine 4",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="The run directory.")
    parser.add_argument("engines", metavar="ENGINES", type=int, help="How many engines the run should have.")
    arguments = parser.parse_args(argv)
    run = Run.open(arguments.run)
    if run.settings.get("in_process"):
        raise UsageError(f"{arguments.run} runs with --in-process, which has one engine. Resume it without that flag.")
    if (status := run.status) != "running":
        raise UsageError(f"{arguments.run} is not running: its status is {status}.")
    request_engines(arguments.run, arguments.engines)
    logger.info("Asked for %d engines. The job's log shows the answer.", arguments.engines)
    return 0
