"""The statistics that the detectors share. Each takes time linear in the length of a run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Values: TypeAlias = NDArray[np.float64]


def correlation(a: Values, b: Values) -> float:
    a, b = a - a.mean(), b - b.mean()
    norm = float(np.sqrt(a @ a) * np.sqrt(b @ b))
    return float(a @ b) / norm if norm > 1e-18 else 0.0


def bend(values: Values) -> int:
    """Index of the first value to leave a straight line, by the least-squares fit of two joined lines."""
    n = len(values)
    if n < 4:
        return n - 1
    x = np.arange(n) - (n - 1) / 2
    residual = values - values.mean() - x * (x @ values) / (x @ x)
    # For a knot with m points after it, the hinge is 0, ..., 0, 1, ..., m. All its sums have closed forms.
    m = np.arange(1.0, n - 1)
    total, squares = m * (m + 1) / 2, m * (m + 1) * (2 * m + 1) / 6
    along_x = squares + total * (x[-1] - m)
    fit = np.cumsum(np.cumsum(residual[::-1]))[: n - 2]
    gain = fit * np.abs(fit) / (squares - total**2 / n - along_x**2 / (x @ x))
    return n - 1 - int(np.argmax(gain))


@dataclass(frozen=True)
class Stretch:
    """Positions in a series over which a condition held."""

    start: int
    end: int
    """Inclusive."""
    ongoing: bool
    from_start: bool

    @property
    def focus(self) -> int:
        """The position to measure at: the end if it is ongoing, and otherwise the middle."""
        return self.end if self.ongoing else (self.start + self.end) // 2


@dataclass(frozen=True)
class Series:
    """The finite values of one metric, and the size of the window over which they are smoothed."""

    name: str
    steps: Values
    values: Values
    window: int

    def __len__(self) -> int:
        return len(self.values)

    def derive(self, values: Values) -> Series:
        return Series(self.name, self.steps, values, self.window)

    @cached_property
    def _padded(self) -> Values:
        return np.concatenate([np.full(self.window - 1, self.values[0]), self.values])

    @cached_property
    def level(self) -> Values:
        """The trailing median, which a spike does not move."""
        windows = np.sort(self._padded[np.arange(len(self))[:, None] + np.arange(self.window)])
        return (windows[:, (self.window - 1) // 2] + windows[:, self.window // 2]) / 2

    @cached_property
    def mean(self) -> Values:
        """The trailing mean, for shares of a small batch, which take few distinct values."""
        return np.convolve(self._padded, np.ones(self.window), "valid") / self.window

    @cached_property
    def noise(self) -> float:
        """The standard deviation of one value about its trend, from the differences between neighbours."""
        return 0.886 * float(np.abs(self.values[1:] - self.values[:-1]).sum()) / max(len(self) - 1, 1)

    @property
    def margin(self) -> float:
        """Two standard errors of `mean`."""
        return float(2 * self.noise / self.window**0.5)

    @cached_property
    def baseline(self) -> float:
        return median_low(self.values[: min(max(self.window, len(self) // 10), 60)])

    def at(self, step: float) -> int:
        """Position of the last value at or before `step`, or 0."""
        return max(int(self.steps.searchsorted(step, "right")) - 1, 0)

    def stretch(self, holds: NDArray[np.bool_]) -> Stretch | None:
        """The ongoing stretch where `holds` is true, or else the longest past one. Brief gaps do not end a stretch."""
        first = self.window - 1  # Earlier windows are part padding.
        where = holds[first:].nonzero()[0] + first
        if not len(where):
            return None
        breaks = (where[1:] - where[:-1] > self.window).nonzero()[0]
        starts, ends = np.append(0, breaks + 1), np.append(breaks, len(where) - 1)
        counts = ends - starts + 1
        ongoing = where[-1] >= len(self) - self.window and counts[-1] >= self.window // 2
        chosen = -1 if ongoing else int(counts.argmax())
        start, end = int(where[starts[chosen]]), int(where[ends[chosen]])
        from_start = start == first
        # Many metrics start badly and improve with training.
        if not ongoing and (from_start or counts[chosen] < 2 * self.window):
            return None
        return Stretch(start, end, bool(ongoing), from_start)

    def onset(self, stretch: Stretch, rising: bool = True) -> int:
        """Position at which the move towards `stretch` began."""
        sign = 1.0 if rising else -1.0
        values, level = sign * self.values[: stretch.start + 1], sign * self.level[: stretch.start + 1]
        reached = sign * median_low(self.values[stretch.start - self.window + 1 : stretch.start + 1])
        if stretch.from_start:
            near = values >= reached - max(0.25 * abs(reached), 2 * self.noise)
            return int(near.argmax())
        # Fit up to the middle of the move, since its end may level off, and no further back than a line can follow.
        low = int(level.argmin())
        halfway = (level[low] + level[-1]) / 2
        below = low + int((level[low:] <= halfway).nonzero()[0][-1])
        past = (values[max(below - self.window + 1, 0) :] > level[-1] - (level[-1] - halfway) / 2).nonzero()[0]
        end = max(below - self.window + 1, 0) + int(past[0]) if len(past) else stretch.start
        begin = max(0, end - max(8 * (end - below), 12 * self.window))
        return begin + bend(values[begin : end + 1])
