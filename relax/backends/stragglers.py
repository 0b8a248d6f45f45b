"""Follows the rank and the engine that are slower than their peers, in four metrics however many there are."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from relax.backends.protocols import Completion, Request

# The weight of the latest step in the average by which the slowest is chosen.
LATEST_WEIGHT = 0.25


@dataclass
class RankTime:
    """One rank's part in training on a batch."""

    seconds: float = 0.0
    outside: float = 0.0
    """The seconds outside collectives."""
    tokens: int = 0
    """0 from a trainer that balances its ranks."""


@dataclass
class _EngineTime:
    calls: list[tuple[float, float]] = field(default_factory=list)
    passes: int = 0
    """The length of each call's longest response, added up."""
    tokens: int = 0


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of the spans."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def _median_of_others(values: np.ndarray) -> np.ndarray:
    """For each value, the upper median of the rest. Otherwise one of two would be compared with itself."""
    order, middle = np.sort(values), (len(values) - 1) // 2
    return np.where(values <= order[middle], order[middle + 1], order[middle])


def rank_lags(times: list[RankTime], stages: int) -> dict[int, float]:
    """For each rank with a peer in its pipeline stage: the share of the training time that it takes more than they do.
    One that had more tokens is allowed that much longer."""
    lags, size = dict[int, float](), len(times) // stages
    for first in range(0, len(times), size) if size > 1 else ():
        peers = times[first : first + size]
        outside, tokens = np.array([t.outside for t in peers]), np.array([t.tokens or 1 for t in peers])
        allowed = _median_of_others(outside) * np.maximum(tokens / _median_of_others(tokens), 1)
        lags |= dict(enumerate(((outside - allowed) / max(t.seconds for t in peers)).tolist(), first))
    return lags


class Stragglers:
    """The slowest is chosen by the steps before, and its lag is that of this step. The largest of a thousand lags would
    always be large, while this one is about 0 unless the same rank stays slow."""

    def __init__(self, stages: int) -> None:
        self._stages = stages
        self._engines: dict[int, _EngineTime] = defaultdict(_EngineTime)
        self._averages: dict[str, dict[int, float]] = {"rank": {}, "engine": {}}

    def note_call(self, slot: int, began: float, requests: list[Request], answer: list[list[Completion]]) -> None:
        if lengths := [len(completion.tokens) for group in answer for completion in group]:
            engine = self._engines[slot]
            engine.calls.append((began, began + answer[0][0].seconds))
            engine.passes += max(lengths)
            engine.tokens += sum(lengths) + sum(len(request.tokens) for request in requests)

    def _engine_lags(self) -> dict[int, float]:
        """The share of its time that an engine takes more than its peers. More load makes a pass slower and a token
        cheaper, so it must be slower by both measures."""
        engines = {slot: each for slot, each in self._engines.items() if each.passes and covered(each.calls)}
        self._engines.clear()
        if len(engines) < 2:
            return {}
        a_pass = [sum(end - start for start, end in each.calls) / each.passes for each in engines.values()]
        a_token = [covered(each.calls) / each.tokens for each in engines.values()]
        lags = np.minimum(*(1 - _median_of_others(np.array(costs)) / costs for costs in (a_pass, a_token)))
        return dict(zip(engines, np.maximum(lags, -1).tolist(), strict=True))

    def metrics(self, times: list[RankTime]) -> dict[str, float]:
        """Of a step: its training, and the engines' calls since the last."""
        metrics: dict[str, float] = {}
        for role, lags in (("rank", rank_lags(times, self._stages)), ("engine", self._engine_lags())):
            averages = self._averages[role]
            if known := lags.keys() & averages.keys():
                slowest = max(known, key=averages.__getitem__)
                metrics |= {f"slowest_{role}": slowest, f"slowest_{role}_lag": lags[slowest]}
            for index, lag in lags.items():
                averages[index] = (1 - LATEST_WEIGHT) * averages.get(index, 0) + LATEST_WEIGHT * lag
        return metrics
