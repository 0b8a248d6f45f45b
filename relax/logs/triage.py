"""Finds the root cause of a job's failure from its log, in one pass and in bounded memory."""

import copy
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from relax.logs import skim
from relax.logs.blocks import BLOCK, Blocks
from relax.logs.causes import CAUSES, UNKNOWN
from relax.logs.causes.remedies import remedy_for
from relax.logs.evidence import Evidence
from relax.logs.findings import Weight
from relax.logs.lines import parse, parse_all, shorten

_MAX_SHOWN = 2000


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    """A name from the table of causes, or `none` for a healthy log."""
    line: str | None = None
    line_number: int | None = None
    """From 1, counting line feeds as `grep -n` does. None if the line is the job's status message."""
    actor: str | None = None
    context: list[str] = field(default_factory=list)
    """Lines of the same process around `line`, which is among them."""
    advice: str | None = None
    retryable: bool = False

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self) -> str:
        """Formats the diagnosis for the terminal."""
        if self.cause == "none":
            return "cause: none. The log shows no failure."
        parts = [f"cause: {self.cause}" + (" (a retry may succeed)" if self.retryable else "")]
        if self.line is not None:
            place = "job status" if self.line_number is None else f"line {self.line_number}"
            parts += [f"actor: {self.actor}"] if self.actor else []
            parts += [f"{place}: {self.line}"]
        if len(self.context) > 1:
            parts += ["", *(f"{'>' if text == self.line else ' '} {text}" for text in self.context)]
        return "\n".join([*parts, "", textwrap.fill(self.advice or "", 100, break_on_hyphens=False)])


class Triager:
    """Reads a log as it grows. `diagnosis` may be asked for at any time, and reading goes on afterwards."""

    def __init__(self) -> None:
        self._blocks = Blocks()
        self._evidence = Evidence()
        self._backlog = skim.Backlog()
        self._lines = 0
        self._lines_to_parse = 0  # How many more lines to parse, even if they match no pattern.
        self._last: tuple[bytes, int] | None = None

    def feed(self, data: bytes) -> None:
        """Takes the next bytes of the log, cut anywhere."""
        for start in range(0, len(data), BLOCK):
            self._blocks.add(data[start : start + BLOCK])
            if len(self._blocks) >= BLOCK:
                self._advance(everything=False)

    def end(self, status: str, message: str = "") -> None:
        """Takes Ray's final status and message, which can name a cause that the log lacks, such as a killed driver."""
        if self._blocks.rest().rpartition(b"\n")[2]:
            self._blocks.add(b"\n")
        self._advance()
        if status == "FAILED":
            self._evidence.read(parse(" ".join(message.split())), self._lines + 1)
        self._evidence.outcome = {"FAILED": "failed", "SUCCEEDED": "succeeded"}.get(status, self._evidence.outcome)

    @property
    def step(self) -> int | None:
        """The last training step that the log has reported."""
        self._advance()
        return self._evidence.step

    def diagnosis(self, failed: bool = False, stalled_for: float | None = None) -> Diagnosis:
        """Returns the diagnosis of the log so far.

        `failed` says that the job is known to have failed, and `stalled_for` that it is running but has made no
        progress for that many seconds. With either, the cause is never `none`.
        """
        self._advance()
        evidence, last = self._evidence, self._last
        if (rest := self._blocks.rest()).strip():
            evidence, last = copy.deepcopy(evidence), (rest, self._lines + 1)
            for line in parse_all(rest):
                evidence.read(line, self._lines + 1)
        failed = failed or evidence.outcome == "failed"
        stalled = stalled_for is not None and not failed
        finding = evidence.root_cause(failed)
        if finding and not (stalled and finding.cause is UNKNOWN and finding.weight <= Weight.CASCADE):
            cause, context = finding.cause, [_shown(text) for text in finding.context]
            text = _shown(finding.line.text)
            number = finding.number if finding.number <= self._lines + bool(rest) else None
            advice = " ".join(filter(None, [remedy_for(cause.name, "\n".join(context)), cause.advice]))
            return Diagnosis(cause.name, text, number, finding.actor, context, advice, cause.retryable)
        if not (failed or stalled):
            return Diagnosis("none")
        cause, advice = UNKNOWN, "The job failed, but its log shows no error. `relax status` may say how it ended."
        if stalled:
            cause = CAUSES["stalled"]
            since = "before its first step" if evidence.step is None else f"after step {evidence.step}"
            advice = f"No progress for {stalled_for:.0f} s, {since}. {cause.advice}"
        if last is None:
            return Diagnosis(cause.name, advice=advice)
        line = parse(last[0].decode(errors="replace").rstrip().rpartition("\r")[2])
        return Diagnosis(cause.name, _shown(line.text), last[1], line.actor, [_shown(line.text)], advice)

    def _advance(self, everything: bool = True) -> None:
        if data := self._blocks.take():
            self._backlog.add(data, self._lines + 1)
            self._lines += data.count(b"\n")
            if end := len(data.rstrip()):
                start = skim.line_at(data, end - 1)[0]
                self._last = (data[start:end], self._lines + 1 - data.count(b"\n", start))
        for block in self._backlog.due(everything):
            if block.earlier_dropped:
                self._evidence.forget()
            if len(block.data) < BLOCK // 2:
                self._backlog.forget_templates()
            elif self._backlog.only_repeats(block, self._evidence.step):
                continue
            self._read(block.data, block.first_line)

    def _read(self, data: bytes, number: int) -> None:
        start, skimmer = 0, skim.Skimmer(data)
        while start < len(data) and (hit := start if self._lines_to_parse else skimmer.next_notable(start)) >= 0:
            begin, end = skim.line_at(data, hit)
            number += data.count(b"\n", start, begin)
            wanted = max(self._evidence.read(line, number) for line in parse_all(data[begin:end]))
            self._lines_to_parse = max(wanted, self._lines_to_parse - 1)
            start, number = end, number + 1


def triage(chunks: Iterable[bytes]) -> Diagnosis:
    """The diagnosis of a whole log."""
    triager = Triager()
    for chunk in chunks:
        triager.feed(chunk)
    return triager.diagnosis()


def _shown(text: str) -> str:
    return shorten(text, _MAX_SHOWN)
