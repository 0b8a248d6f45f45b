"""A run as the detectors see it: settings, and a series for each metric."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from relax.config.doctor import Thresholds
from relax.doctor.progress import Progress, judge_progress
from relax.doctor.series import Series, Values

POSITIONAL = "kl_positional"


class CannotJudge(Exception):
    """The recording lacks what a detector needs. The message says what."""


class NotApplicable(Exception):
    """The signature is about a kind of run that this is not, so it counts as neither judged nor not judged."""


class History:
    def __init__(
        self, columns: Mapping[str, tuple[ArrayLike, ArrayLike]], settings: Mapping[str, Any], limits: Thresholds
    ) -> None:
        """`columns` holds steps and values by metric. The list `kl_positional` is `kl_positional.0` and so on."""
        self._columns = columns
        self._series: dict[str, Series] = {}
        self.settings = settings
        self.limits = limits

    def number(self, setting: str) -> float | None:
        value = self.settings.get(setting)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None

    def names(self, prefix: str | tuple[str, ...], suffix: str = "") -> list[str]:
        return sorted(name for name in self._columns if name.startswith(prefix) and name.endswith(suffix))

    def raw(self, name: str) -> tuple[Values, Values]:
        steps, values = self._columns.get(name, ((), ()))
        steps, values = np.array(steps, dtype=np.float64), np.array(values, dtype=np.float64)
        if switch := self.number("sft_warmup_steps"):  # Compared with SFT steps, RL steps would look like a fault.
            rl = steps >= switch if name.startswith("eval.") else steps > switch
            return steps[rl], values[rl]
        return steps, values

    def series(self, *names: str, least: int | None = None) -> Series:
        """The first of `names` that has `least` finite values; by default, enough for a trend."""
        least = least or self.limits.min_steps
        most = 0
        for series in map(self._finite_series, names):
            if len(series) >= least:
                return series
            most = max(most, len(series))
        if most:
            raise CannotJudge(f"needs {least} finite values of {' or '.join(names)}, and has {most}")
        raise CannotJudge(f"{' or '.join(names)} was not recorded, or is never finite")

    def optional(self, *names: str, least: int | None = None) -> Series | None:
        try:
            return self.series(*names, least=least)
        except CannotJudge:
            return None

    def _finite_series(self, name: str) -> Series:
        if name not in self._series:
            steps, values = self.raw(name)
            # The bound keeps sums of squares finite, and NaN fails the comparison.
            keep = np.abs(values) < 1e60
            self._series[name] = Series(name, steps[keep], values[keep], self._window(int(keep.sum())))
        return self._series[name]

    def _window(self, length: int) -> int:
        """The smoothing window: length / 25, from 4 to 20 steps. The minimum is 6 if a step has few samples."""
        samples = (self.number("rollout_batch_size") or 0) * (self.number("n_samples_per_prompt") or 0)
        return min(max(length // 25, 6 if 0 < samples < 64 and length >= 8 else 4), 20, length)

    @cached_property
    def progress(self) -> Progress:
        return judge_progress(self)
