"""Finds the few lines of a log that can matter, so that Python need not read the others."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from relax.logs import progress, quotes, signals
from relax.logs.causes import CAUSES
from relax.logs.evidence import STEPS_TO_FORGET, healthy_step
from relax.logs.lines import parse_all
from relax.logs.patterns import AnyOf, listed

_TABLE = [getattr(cause, group) for cause in CAUSES.values() for group in ("signs", "symptoms", "waits", "omens")]
_OTHERS = [
    *(signals.JOB_STARTED, signals.JOB_SUCCEEDED, signals.JOB_FAILED, signals.MOVED_ON, signals.FINISHED),
    *(signals.CASCADE, signals.SURVIVED, signals.IGNORED),
    *(quotes.SAMPLE, quotes.OPENERS, quotes.CLOSERS, quotes.ENDS, progress.CANDIDATE),
    r"""(?-i:Error|Exception|ERROR|FATAL|CRITICAL|Traceback|File "|ray::|\b[EF]\d{3,4} | [EFC] \d+ \d+\])""",
]
_WINDOW = 4 << 10
_MOST_CANDIDATES = 60
_MOST_SHAPES = 50_000
_MOST_WAITING = 24 << 20
_VARYING = b"0123456789abcdef.-"


def _unanchored(text: str) -> str:
    """The patterns as they apply to a raw line, which has prefixes and colour codes around its body."""
    patterns = (pattern.replace(r"^\W{0,8}", "").replace("[^", "\0") for pattern in listed(text))
    return "\n".join(pattern.replace("^", "").replace("$", "").replace("\0", "[^") for pattern in patterns)


_NOTABLE = AnyOf(*map(_unanchored, (*_TABLE, *_OTHERS)))
_SAMPLE = AnyOf(quotes.SAMPLE)
_STEP = AnyOf(progress.CANDIDATE)


def line_at(data: bytes, position: int) -> tuple[int, int]:
    """The start and end of the line that holds `position`, with its line feed."""
    return data.rfind(b"\n", 0, position) + 1, data.find(b"\n", position) + 1 or len(data)


def next_notable(data: bytes, position: int) -> int:
    """A position in the next line that may say something about the job, or -1."""
    while (hit := _NOTABLE.find(data, position)) >= 0:
        position = data.find(b"\n", hit) + 1 or len(data)
        if _SAMPLE.find(data, hit, min(position, hit + 80)) != hit:
            break
    return hit


def last_steps(data: bytes) -> list[int]:
    """The last few steps that `data` reports, latest first."""
    steps: list[int] = []
    end, examined, window = len(data), 0, _WINDOW
    while end and len(set(steps)) <= STEPS_TO_FORGET and examined < _MOST_CANDIDATES:
        start = position = line_at(data, max(0, end - window))[0]
        found = []
        while position < end and examined < _MOST_CANDIDATES and (hit := _STEP.find(data, position, end)) >= 0:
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
    outlives: bool = False
    """Whether all that came before this block was dropped, because the job went on for some steps after it."""


class Backlog:
    """Puts off reading blocks. Most are never read, since later steps show that the job outlived what is in them."""

    def __init__(self) -> None:
        self._blocks: deque[Block] = deque()
        self._shapes: set[int] = set()

    def add(self, data: bytes, first_line: int) -> None:
        blocks = self._blocks
        blocks.append(Block(data, first_line, last_steps(data)[::-1]))
        # One block is kept in between, because Ray repeats a failed job's last lines, and they may be steps.
        while len(blocks) > 2 and _changes(list(blocks)[2:]) >= STEPS_TO_FORGET:
            blocks.popleft()
            blocks[0] = blocks[0]._replace(outlives=True)

    def due(self, everything: bool) -> Iterator[Block]:
        """Takes out the blocks that there is no room to keep, or all of them."""
        while self._blocks and (everything or sum(len(block.data) for block in self._blocks) > _MOST_WAITING):
            yield self._blocks.popleft()

    def only_repeats(self, block: Block, step: int | None) -> bool:
        """Whether the block repeats, with other numbers, what was read since `step`, as a storm of retries does."""
        if block.outlives or any(other != step for other in block.steps):
            self._shapes.clear()
            return False
        shapes = set(map(hash, block.data.translate(None, _VARYING).split(b"\n")))
        repeats = shapes <= self._shapes
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes |= shapes
        return repeats

    def forget_shapes(self) -> None:
        self._shapes.clear()


def _changes(blocks: list[Block]) -> int:
    steps = [step for block in blocks for step in block.steps]
    return sum(map(int.__ne__, steps, steps[1:]))
