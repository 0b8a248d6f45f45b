"""Measures the time that a rank spends outside collectives. Ranks finish a step together, so only that shows which of
them the others wait for."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from relax.backends.stragglers import RankTime, covered

_COMMUNICATES = re.compile(
    r"_?(?:all_?(?:reduce|gather|to_?all)|reduce|broadcast|barrier|gather|scatter|send|recv|end_coalescing|wait$)"
)

_tokens = 0


def count_tokens(count: int) -> None:
    """For a trainer whose ranks get unequal shares of a batch."""
    global _tokens
    _tokens += count


def _event() -> Any:
    """A GPU runs behind the host, so only its own stream can tell how long it waited."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@contextlib.contextmanager
def measuring(device: str) -> Iterator[RankTime]:
    """Fills in what it gives, at the end. Torch has no hook for collectives, so this wraps the methods of the process
    group, which the functions of `torch.distributed` call."""
    on_gpu, spans = device != "cpu", list[tuple[Any, Any]]()
    mark: Callable[[], Any] = _event if on_gpu else time.perf_counter

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if on_gpu and torch.cuda.is_current_stream_capturing():
                return method(*arguments, **keywords)
            began, result = mark(), method(*arguments, **keywords)
            spans.append((began, mark()))
            return result

        return timed

    measured, tokens, start = RankTime(), _tokens, mark()
    with contextlib.ExitStack() as stack:
        for owner in (dist.ProcessGroup, dist.Work):
            for name in filter(_COMMUNICATES.match, list(vars(owner))):
                stack.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, wrap(getattr(owner, name)))
        yield measured
    end = mark()
    if on_gpu:
        torch.cuda.synchronize(device)

    def seconds(moment: Any) -> float:
        return float(start.elapsed_time(moment) / 1000 if on_gpu else moment - start)

    measured.seconds, measured.tokens = seconds(end), _tokens - tokens
    measured.outside = measured.seconds - covered([(seconds(began), seconds(ended)) for began, ended in spans])
