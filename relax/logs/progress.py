"""Recognises the line that a trainer prints for each step: ours, slime's, verl's, OpenRLHF's and Megatron's."""

import re

from relax.logs.lines import Line
from relax.logs.quotes import starts_quote

# Every line that `step_in` accepts matches this, so that a search can skip the others.
CANDIDATE = r"""(?:step|iteration)['"]?[ \t:=]+\d"""
# The bar over a whole run, of verl and of EasyR1.
BAR = r"(?:Training Progress|Running step): +\d+%"

_BAR = re.compile(BAR + r"\|[^|]*\| *(\d{1,12})(?:\.\d+)?/(\d{1,12})(?:\.\d+)? \[")
_LEADING = re.compile(r"\W{0,40}(?:(?:step|iteration)[ \t:=]+|[Gg]lobal[ _]step[ :=]+|Step (?=\d+ ?/ ?\d))(\d{1,12})\b")
_ANYWHERE = re.compile(r"""(?<![\w/])(?:global_|train/)?(?:step|iteration)['"]?[ \t:=]+(\d{1,12})\b(?!\.\d)""", re.I)
_METRIC = re.compile(
    r"""(?:loss|reward|grad.norm|entropy|score)[\w/]{0,30}['"]?[:= ] {0,20}(?:-?\d|-?nan|-?inf)""", re.I
)
# A model that reasons aloud writes "Step 1: add the two numbers".
_PROSE = re.compile(r"[:.)]\** +(?:[A-Za-z']+,? ){3}")
_NOT_DONE = re.compile(
    r"\b(?:failed|timed out|raised|aborted|resum\w+|loading)\b(?![\w/]*['\"]?[:= ] ?\d)|\w(?:Error|Exception)\b"
)


def step_in(line: Line) -> int | None:
    """The number of the training step that this line of a log reports, or None for any other line."""
    body = line.body
    if line.level in ("warning", "error") or not ("tep" in body or "teration" in body):
        return None
    match = _LEADING.match(body)
    if not match and _METRIC.search(body) and not starts_quote(line):
        match = _ANYWHERE.search(body, 0, 120)
    if not match or _PROSE.match(body, match.end()) or _NOT_DONE.search(body) or body.startswith("relax: "):
        return None
    return int(match[1])


def bar_in(line: Line) -> tuple[int, int] | None:
    """The steps done and the steps planned, if the line has the progress bar of a whole run."""
    match = _BAR.search(line.text) if "%|" in line.text and not line.repeated else None
    return (int(match[1]), int(match[2])) if match else None
