"""Finds the few lines of a block that can matter, so that Python need not read the others."""

from relax.logs import progress, quotes, signals
from relax.logs.causes import CAUSES
from relax.logs.evidence import STEPS_TO_FORGET, healthy_step
from relax.logs.lines import parse_all
from relax.logs.patterns import AnyOf, listed

_TABLE = [getattr(cause, group) for cause in CAUSES.values() for group in ("signs", "symptoms", "waits", "omens")]
_EVENTS = [signals.JOB_STARTED, signals.JOB_SUCCEEDED, signals.JOB_FAILED]
_OTHERS = [
    *(signals.CASCADE, signals.SURVIVED, signals.IGNORED, signals.MOVED_ON, signals.FINISHED),
    *(quotes.OPENERS, quotes.CLOSERS, quotes.ENDS, progress.CANDIDATE),
    r"""(?-i:Error|Exception|ERROR|FATAL|CRITICAL|Traceback|File "|ray::|\bE\d{3,4} | [EFC] \d+ \d+\])""",
]


def _unanchored(text: str) -> str:
    """The patterns as they apply to a raw line, which has prefixes and colour codes around its body."""
    return "\n".join(p.replace("[^", "\0").replace("^", "").replace("\0", "[^").replace("$", "") for p in listed(text))


NOTABLE = AnyOf(*map(_unanchored, (*_TABLE, *_EVENTS, *_OTHERS)))
_EVENT = AnyOf(*_EVENTS)
_STEP = AnyOf(progress.CANDIDATE)
_WINDOW = 8 << 10
_MOST_CANDIDATES = 300
_VARYING = b"0123456789abcdef.-"
_MOST_SHAPES = 50_000


def line_at(block: bytes, position: int) -> tuple[int, int]:
    """The start and end of the line that holds `position`, with its line feed."""
    return block.rfind(b"\n", 0, position) + 1, block.find(b"\n", position) + 1 or len(block)


def last_steps(block: bytes) -> list[tuple[int, int]]:
    """The last few changes of step in the block, latest first, as (start of the line, step)."""
    steps: list[tuple[int, int]] = []
    end, examined = len(block), 0
    while end and len(steps) <= STEPS_TO_FORGET and examined < _MOST_CANDIDATES:
        start = position = line_at(block, max(0, end - _WINDOW))[0]
        found = []
        while position < end and (hit := _STEP.find(block, position, end)) >= 0:
            begin, position = line_at(block, hit)
            examined += 1
            if (step := healthy_step(parse_all(block[begin:position])[-1])) is not None:
                found.append((begin, step))
        for begin, step in reversed(found):
            if not steps or step != steps[-1][1]:
                steps.append((begin, step))
        end = start
    return steps


def outlived(block: bytes, steps: list[tuple[int, int]]) -> int:
    """How many bytes at the start of the block are followed by so many steps that nothing in them counts."""
    if len(steps) <= STEPS_TO_FORGET:
        return 0
    end = steps[STEPS_TO_FORGET][0]
    return end if _EVENT.find(block, 0, end) < 0 else 0


class Repeats:
    """Recognises a block that only repeats earlier lines with other numbers, as a storm of retries does."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def only(self, block: bytes) -> bool:
        shapes = set(map(hash, block.translate(None, _VARYING).split(b"\n")))
        if shapes <= self._seen:
            return True
        if len(self._seen) < _MOST_SHAPES:
            self._seen |= shapes
        return False

    def clear(self) -> None:
        self._seen.clear()
