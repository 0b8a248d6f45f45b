"""Finds the few lines of a log that can matter, so that Python need not read the others."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from relax.logs import progress, quotes, signals
from relax.logs.evidence import STEPS_TO_FORGET, healthy_step
from relax.logs.findings import MESSAGE_PATTERNS
from relax.logs.lines import parse_all
from relax.logs.patterns import AnyOf, split_patterns

_TABLE = [patterns for _, patterns in MESSAGE_PATTERNS]
_OTHERS = [
    *(signals.JOB_STARTED, signals.JOB_SUCCEEDED, signals.JOB_FAILED, signals.MOVED_ON, signals.FINISHED),
    *(signals.CASCADE, signals.SURVIVED, signals.IGNORED, signals.SHUTDOWN, progress.BAR),
    *(quotes.SAMPLE, quotes.OPENERS, quotes.CLOSERS, quotes.ENDS, progress.CANDIDATE),
    r"""(?-i:Error|Exception|ERROR|FATAL|CRITICAL|Traceback|File "|ray::|\b[EF]\d{3,4} | [EFC] \d+ \d+\])""",
]
_WINDOW = 4 << 10
_MAX_CANDIDATES = 60
_MAX_TEMPLATES = 50_000
_MAX_BACKLOG_BYTES = 24 << 20
_VARYING = b"0123456789abcdef.-"


def _unanchored(text: str) -> str:
    """The patterns as they apply to a raw line, which has prefixes and colour codes around its body."""
    patterns = (pattern.replace(r"^\W{0,8}", "").replace("[^", "\0") for pattern in split_patterns(text))
    return "\n".join(pattern.replace("^", "").replace("$", "").replace("\0", "[^") for pattern in patterns)


_PATTERNS = split_patterns("\n".join(map(_unanchored, (*_TABLE, *_OTHERS))))
# Patterns with a gap multiply the states of the others. In one automaton, varied text overflows RE2's cache of states,
# and is then read 50 times slower.
_NOTABLE = [AnyOf(*(pattern for pattern in _PATTERNS if (".*" in pattern) == gap)) for gap in (False, True)]
_SAMPLE = AnyOf(quotes.SAMPLE)
_STEP = AnyOf(progress.CANDIDATE)


def line_at(data: bytes, position: int) -> tuple[int, int]:
    """The start and end of the line that holds `position`, with its line feed."""
    return data.rfind(b"\n", 0, position) + 1, data.find(b"\n", position) + 1 or len(data)


class Skimmer:
    """Searches one block, at positions that never go back."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._hits = [patterns.find(data) for patterns in _NOTABLE]

    def next_notable(self, position: int) -> int:
        """A position in the next line that may say something about the job, or -1."""
        data = self._data
        while (hit := self._first_hit(position)) >= 0:
            position = data.find(b"\n", hit) + 1 or len(data)
            if _SAMPLE.find(data, hit, min(position, hit + 80)) != hit:
                break
        return hit

    def _first_hit(self, position: int) -> int:
        for index, patterns in enumerate(_NOTABLE):
            if 0 <= self._hits[index] < position:
                self._hits[index] = patterns.find(self._data, position)
        return min((hit for hit in self._hits if hit >= 0), default=-1)


def last_steps(data: bytes) -> list[int]:
    """The last few steps that `data` reports, latest first."""
    steps: list[int] = []
    end, examined, window = len(data), 0, _WINDOW
    while end and len(set(steps)) <= STEPS_TO_FORGET and examined < _MAX_CANDIDATES:
        start = position = line_at(data, max(0, end - window))[0]
        found = []
        while position < end and examined < _MAX_CANDIDATES and (hit := _STEP.find(data, position, end)) >= 0:
            begin, position = line_at(data, hit)
            examined += 1
            found.append(healthy_step(parse_all(data[begin:position])[-1]))
        steps += [step for step in reversed(found) if step is not None]
        end, window = start, window * 2
    return steps


class Block(NamedTuple):
    data: bytes
    first_line: int
    steps: list[int]
    earlier_dropped: bool = False
    """Whether the blocks before this one were dropped, because the job ran for several more steps."""


class Backlog:
    """Defers reading blocks. Most are never read, since later steps show that the job survived any errors in them."""

    def __init__(self) -> None:
        self._blocks: deque[Block] = deque()
        self._templates: set[int] = set()

    def add(self, data: bytes, first_line: int) -> None:
        blocks = self._blocks
        blocks.append(Block(data, first_line, last_steps(data)[::-1]))
        # One block is kept in between, because Ray repeats a failed job's last lines, and they may be steps.
        while len(blocks) > 2 and _changes(list(blocks)[2:]) >= STEPS_TO_FORGET:
            blocks.popleft()
            blocks[0] = blocks[0]._replace(earlier_dropped=True)

    def due(self, everything: bool) -> Iterator[Block]:
        """Pops the oldest blocks until the rest fit in the size limit, or all of them with `everything`."""
        while self._blocks and (everything or sum(len(block.data) for block in self._blocks) > _MAX_BACKLOG_BYTES):
            yield self._blocks.popleft()

    def only_repeats(self, block: Block, step: int | None) -> bool:
        """Whether the block repeats, with other numbers, what was read since `step`, as a storm of retries does."""
        if block.earlier_dropped or any(other != step for other in block.steps):
            self._templates.clear()
            return False
        if len(self._templates) >= _MAX_TEMPLATES:  # No more are kept, so a new one near the start decides.
            start = block.data[: line_at(block.data, _WINDOW)[1]]
            return _templates(start) <= self._templates and _templates(block.data) <= self._templates
        templates = _templates(block.data)
        repeats = templates <= self._templates
        self._templates |= templates
        return repeats

    def forget_templates(self) -> None:
        self._templates.clear()


def _templates(data: bytes) -> set[int]:
    return set(map(hash, data.translate(None, _VARYING).split(b"\n")))


def _changes(blocks: list[Block]) -> int:
    steps = [step for block in blocks for step in block.steps]
    return sum(map(int.__ne__, steps, steps[1:]))
