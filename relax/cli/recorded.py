"""Helpers for the commands that read recorded runs."""

import argparse
import json
import logging
import re
from typing import Any

from relax.config.flags import Parser
from relax.record import Run
from relax.record.layout import plain, strict
from relax.record.text import printable

logger = logging.getLogger(__name__)

RUN_HELP = "a run directory, ours or rlprobe's"
STEPS_HELP = "one step, or a range such as 10-20, 10- or 0-20"


def command(name: str, description: str, *examples: str) -> Parser:
    return Parser(f"relax {name}", description, "\n".join(f"relax {name} {example}".strip() for example in examples))


def print_json(value: Any) -> None:
    print(json.dumps(strict(plain(value)), allow_nan=False))


def warn_of_problems(*runs: Run) -> None:
    for run in runs:
        for problem in run.problems:
            logger.warning("%s", printable(f"relax: {run.path}: {problem}"))


def step_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)|(\d*)[-:](\d*)", text)
    if match:
        steps = range(int(match[1] or match[2] or 0), int(match[1] or match[3] or 2**53) + 1)
        if steps:
            return steps
    raise argparse.ArgumentTypeError(f"{text!r} is not {STEPS_HELP}")
