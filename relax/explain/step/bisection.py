"""Finds the samples that make a gradient bad, by halving the batch.

One culprit among 2^k samples takes k passes to find, one on it alone, and one to show that the rest is sound.
"""

import logging
import math
from dataclasses import dataclass, field

from relax.explain.step.culprit import Culprit, examine
from relax.explain.step.replay import Gradient, Replay, norm_of
from relax.sample import Batch

logger = logging.getLogger(__name__)

MAX_CULPRITS = 8


@dataclass
class Search:
    culprits: list[Culprit] = field(default_factory=list)
    rest_norm: float = math.nan
    """Of the gradient without the culprits."""
    is_complete: bool = False
    """Without the culprits, the gradient is sound."""


def units_of(batch: Batch) -> list[Batch]:
    """What cannot be split: the trajectories of one sample, or those that the loss needs together, such as a pair."""
    units: list[Batch] = []
    for t in batch:
        if units and (t.bound or (t.sample is not None and t.sample == units[-1][-1].sample)):
            units[-1].append(t)
        else:
            units.append([t])
    return units


def _joined(units: list[Batch]) -> Batch:
    return [t for unit in units for t in unit]


def _worst_unit(replay: Replay, units: list[Batch], gradient: Gradient) -> int:
    """Follows the half whose gradient is not finite, or else the larger. It uses `gradient` up, to save memory.

    Only the first half needs a pass, since the second half's gradient is the whole's minus the first's.
    """
    start, stop, is_finite = 0, len(units), math.isfinite(norm_of(gradient))
    while stop - start > 1:
        middle = (start + stop) // 2
        first = replay.gradient(_joined(units[start:middle]))
        if is_finite:
            for name in first.keys() & gradient.keys():
                gradient[name] -= first[name]
        if norm_of(first) >= norm_of(gradient) if is_finite else not math.isfinite(norm_of(first)):
            stop = middle
            gradient.clear()
            gradient.update(first)
        else:
            start = middle
        first.clear()
    gradient.clear()
    return start


def find_culprits(replay: Replay, units: list[Batch], gradient: Gradient, limit: float, most: int) -> Search:
    """Takes out the worst unit until the norm of the rest is under `limit`. `gradient` is that of all of them."""
    search, units = Search(rest_norm=norm_of(gradient)), list(units)
    while not search.is_complete and len(search.culprits) < most:
        logger.info("The gradient's norm is %.3g. Bisecting %d parts of the batch.", search.rest_norm, len(units))
        culprit = examine(replay, units.pop(_worst_unit(replay, units, gradient)))
        if math.isfinite(culprit.grad_norm) and not math.isfinite(search.rest_norm):
            break
        search.culprits.append(culprit)
        gradient = replay.gradient(_joined(units)) if units else {}
        search.rest_norm = norm_of(gradient)
        search.is_complete = search.rest_norm < limit
    return search
