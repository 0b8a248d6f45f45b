"""Recognises prompts, model output and tool output that a job prints. An error in them is not the job's."""

import re

from relax.logs.lines import Line

_ROLES = "prompt|response|completion|generation|output|answer|question|solution|observation|assistant|user"
_TAGS = "think|tool_response|tool_call|tool_result|answer|output|observation|interpreter|result|code|stderr|stdout"
# These are also search patterns, so they keep to the syntax that RE2 shares with Python.
OPENERS = rf"""
    \[(?:{_ROLES})\]
    <(?:{_TAGS})>|<\|im_start\|>|<\|start_header_id\|>|\[INST\]|```
    first rollout sample|finish rollout:|rollout samples?:|\bsample ?#?\d+ ?[:(\[|]|\bsample \d+ .{{80}}
    \b(?:model|sampled?|generated|decoded|tool|sandbox|example|eval) (?:{_ROLES}|text|result|stderr|stdout)s?(?: #?\d+)?:
    ['"](?:{_ROLES}|content|text|stderr|stdout)s?['"]: ?\[?['"]
"""
LABEL = rf"(?:{_ROLES}|stderr|stdout)s?(?: #?\d+)?(?::|=['\"])"
CLOSERS = rf"""
    \[(?:score|ground_truth|reward|acc)\]|</(?:{_TAGS})>|<\|(?:im_end|endoftext|eot_id)\|>
"""

_OPENER = re.compile("|".join(line.strip() for line in OPENERS.strip().splitlines()) + rf"|^\W{{0,8}}{LABEL}", re.I)
_CLOSER = re.compile(CLOSERS.strip() + r"|^```$|^\W{0,8}(?:reward|score|label)[:=]", re.I)
_FINAL = re.compile(r"\[(?:score|reward|acc)\]|^\W{0,8}(?:reward|score)[:=]", re.I)
_INLINE = re.compile(r"""\\n|['"][\])}]*(?:, [\w'" ]+[:=].{0,200})?$""")
# What only a real process prints. It is believed even where a sample has no visible end.
_REAL = re.compile(
    r"""ray::\w|^ray\.exceptions\.|^relax: error|^Job '\S+' |^Error executing job|^\*\*\* SIG|^Fatal Python error"""
    r"""|^terminate called|^\s*File "/(?!tmp/(?!ray/)|sandbox|testbed|home/(?:user|sandbox)/)[^"]+", line"""
)
_LONGEST = 400


class Quote:
    """Follows the lines of one writer in and out of quoted text."""

    def __init__(self) -> None:
        self.since: int | None = None
        """The number of the line that opened the quotation, while one is open."""
        self._believed = False

    def read(self, line: Line, number: int) -> tuple[bool, int | None]:
        """Whether the line is quoted and, if it proves that earlier lines were, the number of the first."""
        body = line.body
        if self.since is not None and (line.logged or number - self.since > _LONGEST):
            self.since = None
        opener = _OPENER.search(body)
        if self.since is None:
            if opener is None or is_error_report(line, opener.start()):
                return False, None
            if not (_INLINE.search(body) or _FINAL.search(body)):
                self.since, self._believed = number, False
            return True, None
        if _CLOSER.search(body):
            since, self._believed = self.since, False
            if _FINAL.search(body):
                self.since = None
            return True, since
        self._believed = opener is None and (self._believed or _REAL.search(body) is not None)
        return not self._believed, None


_REPORT = re.compile(r"(?:Error|Exception)\b[^ ]*:|\berror:|\bfailed\b|\bretrying\b|\bFile \"", re.I)


def is_error_report(line: Line, start: int) -> bool:
    """Whether the line reports an error of the job's own before the quotation in it starts."""
    return _REPORT.search(line.body, 0, start) is not None


def opens_quote(line: Line) -> bool:
    opener = _OPENER.search(line.body)
    return opener is not None and not is_error_report(line, opener.start())
