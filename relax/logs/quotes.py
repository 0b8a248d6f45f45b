"""Recognises prompts, model output and tool output that a job prints. An error in them is not the job's."""

import re

from relax.logs import signals
from relax.logs.lines import Line
from relax.logs.patterns import AnyOf

_ROLES = "prompt|response|completion|generation|output|answer|question|solution|observation|assistant|user"
_TAGS = "think|tool_response|tool_call|tool_result|answer|output|observation|interpreter|result|code"

# A whole sample on one line.
SAMPLE = r"first rollout sample|finish rollout:|rollout samples?:|(?-i:\bSample) ?#?\d+[:|].{60}"
_LOOSE = r"(?-i:\bSample) \d+ .{60}"
_JSON = rf"""['"](?:{_ROLES}|content|text|stderr|stdout)s?['"]: ?\[?['"]"""
OPENERS = rf"""
    \[(?:{_ROLES})\]|<(?:{_TAGS})>|<\|im_start\|>|<\|start_header_id\|>|\[INST\]|```|\bsample ?#?\d+ ?[:(\[|]
    \b(?:model|sampled?|generated|decoded|tool|sandbox|example|eval) (?:{_ROLES}|text|result|stderr)s?(?: #?\d+)?:
    ^\W{{0,8}}(?:{_ROLES})s?(?: #?\d+)?(?::|=['"])
"""
# These end a part of a sample. More of it may follow.
CLOSERS = rf"\[ground_truth\]|</(?:{_TAGS})>|<\|(?:im_end|endoftext|eot_id)\|>|^```$"
ENDS = r"\[(?:score|reward|acc)\]|^\W{0,8}(?:reward|score)[:=]"

_ONE_LINE, _OPENER, _CLOSER, _END = AnyOf(SAMPLE, _LOOSE, _JSON), AnyOf(OPENERS), AnyOf(CLOSERS), AnyOf(ENDS)
_ANY = AnyOf(SAMPLE, _LOOSE, _JSON, OPENERS)
_DUMP = AnyOf(signals.DUMP)
_REPORT = re.compile(r"(?:Error|Exception)\b|\bfailed\b|\bretrying\b|\bFile \"", re.IGNORECASE)
_SAMPLE_FAILED = re.compile(r"\bsample ?#?\d+:? (?:\w+ )?(?:failed|raised|crashed|timed out|error:)", re.IGNORECASE)
# Only a real process prints these, so they count as the job's own output even inside a sample with no end marker.
_REAL = re.compile(
    r"""ray::\w|^ray\.exceptions\.|^relax: error|^Job '\S+' |^Error executing job|^\*\*\* SIG|^Fatal Python error"""
    r"""|^terminate called|^Killed$|^\S+: line \d+: +\d+ |^(?:srun|slurmstepd): """
    r"""|^\s*File "/(?!tmp/(?!ray/)|sandbox|testbed|home/(?:user|sandbox)/)[^"]+", line"""
)
_MAX_LINES = 400


def starts_quote(line: Line) -> bool:
    """Whether the line quotes something, and reports no error of the job's own before it does."""
    body = line.body.encode(errors="replace")
    start = _ANY.find(body)
    if start < 0 or line.level == "error" or _SAMPLE_FAILED.search(line.body):
        return False
    return not _REPORT.search(body[:start].decode(errors="replace"))


class Quote:
    """Tracks whether one process's output is inside quoted text."""

    def __init__(self) -> None:
        self.since: int | None = None
        """The number of the line that opened the quotation, while one is open."""
        self._in_real_output = False

    def read(self, line: Line, number: int, in_traceback: bool) -> tuple[bool, int | None]:
        """Returns whether the line is quoted. If it closes a quotation, also returns the line number that opened it."""
        body = line.body
        if self.since is not None and (line.logged or number - self.since > _MAX_LINES):
            self.since = None
        if in_traceback and not line.logged and (body.startswith(" ") or _REPORT.search(body)):
            return False, None  # A reward's code and its errors are full of tags such as <answer>.
        if self.since is None:
            if not starts_quote(line):
                return False, None
            whole = _ONE_LINE(body) or _CLOSER(body.lstrip("`")) or _DUMP(body) or "\\n" in body
            if not whole or body.startswith("["):
                self.since, self._in_real_output = number, False
            return True, None
        if (ends := _END(body)) or _CLOSER(body):
            since, self._in_real_output = self.since, False
            if ends:
                self.since = None
            return True, since
        self._in_real_output = _REAL.search(body) is not None or (self._in_real_output and not _OPENER(body))
        return not self._in_real_output, None
