"""Filters the noise out of a log. Errors are never dropped as noise."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from relax.logs import quotes, skim
from relax.logs.blocks import Blocks
from relax.logs.findings import Weight, Writers, is_harmless
from relax.logs.lines import Line, parse_all
from relax.logs.patterns import AnyOf
from relax.logs.progress import step_in

_NOISE = AnyOf(
    r"""
    Decode batch[,.] #running-req|Prefill batch[,.] #new-seq|gen throughput \(token/s\)|Avg prompt throughput:
    "(?:GET|POST) /\S* HTTP/[\d.]+" 200|HTTP Request: \w+ \S+ "HTTP/[\d.]+ 200|\bNCCL INFO\b
    \[Gloo\] Rank \d+ is connected to|Cache flushed successfully
    """
)
_SAMPLE = AnyOf(r"First rollout sample:|Finish rollout:|Rollout samples:|\bSample \d.{60}")
# This matches more than triage's patterns do, since showing an extra line costs little.
_ERROR = AnyOf(
    r"""
    \b(?:errors?|exceptions?|traceback|fatal|failed|failure|aborted|panicked)\b(?:[^_/]|$)|out of memory
    (?-i:[a-z](?:Error|Exception)\b|\bOOM\b|Traceback)
    """
)
_BAR = re.compile(r"\d%\||\d(?:it|B| examples)? \[\d\d:\d\d|\d% Completed")
_MAX_HELD = 400


@dataclass(frozen=True)
class View:
    """What to show. With none of `errors`, `progress` and `grep`, that is everything but the noise."""

    errors: bool = False
    progress: bool = False
    grep: list[re.Pattern[str]] = field(default_factory=list)
    keep: list[re.Pattern[str]] = field(default_factory=list)
    """Extra lines to show, even if they are noise."""
    drop: list[re.Pattern[str]] = field(default_factory=list)
    """Extra lines to treat as noise."""


class Filter:
    def __init__(self, view: View) -> None:
        self._view = view
        self._writers = Writers()
        self._held: dict[str, list[str]] = {}
        self._number = 0
        self._parse_until = 0  # Up to this line, noise is parsed too, since it can end an open message or sample.

    def read(self, raw: bytes) -> Iterator[str]:
        """What to print for one line of the log."""
        self._number += 1
        if self._is_plain_noise(raw):
            return
        lines = [line for line in parse_all(raw, whole=True) if line.body.strip() or line.logged]
        for index, line in enumerate(lines):
            overwritten = index + 1 < len(lines) and _BAR.search(line.body) is not None
            yield from self._choose(line, overwritten)

    def finish(self) -> Iterator[str]:
        for held in self._held.values():
            yield from held
        self._held.clear()

    def _is_plain_noise(self, raw: bytes) -> bool:
        """A fast check on the raw bytes. Most lines are noise, and parsing them would cost ten times as much."""
        if self._view.grep or self._view.keep or self._number <= self._parse_until or b"\r" in raw[:-1]:
            return False
        return _NOISE.find(raw) >= 0 and _ERROR.find(raw) < 0 and skim.Skimmer(raw).next_notable(0) < 0

    def _choose(self, line: Line, overwritten: bool) -> Iterator[str]:
        view = self._view
        step = step_in(line) is not None
        sample = _SAMPLE(line.body) and quotes.starts_quote(line)
        error, quoted = self._classify(line, step)
        writer = self._writers[line.writer]
        if writer.quote.since is not None or (writer.last and writer.last.raised):
            self._parse_until = self._number + 40
        if line.writer in self._held and not (quoted and writer.quote.since is not None):
            yield from self._held.pop(line.writer)
        wanted = any(pattern.search(line.text) for pattern in (*view.grep, *view.keep))
        dropped = overwritten or any(pattern.search(line.text) for pattern in view.drop)
        if not (view.errors or view.progress or view.grep):
            shown = wanted or (error and not sample) or not (dropped or sample or _NOISE(line.body))
        else:
            shown = (view.errors and error and not quoted) or ((wanted or (view.progress and step)) and not dropped)
        if shown:
            yield line.text
        elif view.errors and error and writer.quote.since not in (None, self._number):
            # This looks like model output, so hold it back. It is printed later unless the sample's end marker appears.
            held = self._held.setdefault(line.writer, [])
            held += [line.text][: _MAX_HELD - len(held)]

    def _classify(self, line: Line, step: bool) -> tuple[bool, bool]:
        """Whether the line is part of an error, and whether it is quoted."""
        if step:
            self._writers.pop(line.writer, None)
        writer = self._writers[line.writer]
        quoted, since = writer.read_quote(line, self._number)
        if since is not None:
            self._held.pop(line.writer, None)
            return False, True
        if quoted:
            return _ERROR(line.body), True
        finding = writer.read(line, self._number)
        if writer.in_traceback or (finding and finding.weight > Weight.MINOR):
            return True, False
        if _NOISE(line.body) or _BAR.search(line.body):
            writer.last = None
        if is_harmless(line.body) or step:
            return False, False
        continues_exception = writer.last is not None and writer.last.raised
        return continues_exception or line.level == "error" or _ERROR(line.body), False


def filtered(chunks: Iterable[bytes], view: View) -> Iterator[list[str]]:
    """The lines to print, in a list for each chunk, so that a live log can be shown as it comes."""
    blocks, line_filter = Blocks(), Filter(view)
    for chunk in chunks:
        blocks.add(chunk)
        yield [text for raw in blocks.take().split(b"\n") if raw for text in line_filter.read(raw)]
    yield [*line_filter.read(blocks.rest()), *line_filter.finish()]
