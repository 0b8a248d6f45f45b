"""Whether a run is learning or has solved its task. Either explains much that would otherwise be alarming."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from relax.doctor.findings import Solved
from relax.doctor.series import Series
from relax.record.sources import REWARD, reward_range
from relax.record.text import one_line

if TYPE_CHECKING:
    from relax.doctor.history import History

# How far, as a share of its range, a noisy reward may fall short of solved. Without a cap, noise could count as solved.
MAX_NOISE_SLACK = 0.1
# A held-out set or a source below this share of its range contradicts a high training reward.
LOW = 0.5
MIN_SOURCE_VALUES, SOURCE_WINDOW = 4, 20


@dataclass(frozen=True)
class Progress:
    span: float
    """The reward's range."""
    gain: float
    """The gain since the start of the run, as a share of the range."""
    benign: str | None = None
    """Set when the task is solved or being solved."""
    solved: Solved | None = None
    doubt: str | None = None
    """Why the task is not solved although the mean reward is high."""


def judge_progress(history: History) -> Progress:
    reward, limits = history.optional("reward_mean", least=2), history.limits
    if reward is None:
        return Progress(1.0, 0.0)
    lows, highs = (history.optional(name, least=2) or reward for name in ("reward_min", "reward_max"))
    low, high = float(lows.values.min()), float(highs.values.max())
    full = history.number("eval_pass_reward") or 1.0
    if bounded := low >= 0 and high <= full:  # A run stuck on partial credit has solved nothing.
        low, high = 0.0, full
    span = high - low or 1.0
    now, start = float(reward.mean[-1]), min(reward.baseline, float(reward.values[0]))
    gain = (now - start) / span
    lately = now - float(reward.mean[max(len(reward) - 1 - 2 * reward.window, 0)])
    rising = "the reward is still rising" if lately >= max(limits.progress * span, reward.margin) else None
    slack = min(reward.margin / 2, MAX_NOISE_SLACK * span)
    if now - low + slack < limits.solved * span or gain < limits.progress / 2:
        return Progress(span, gain, rising)

    # On an unknown scale, one outlier can stretch the range. And a mean alone does not show where the top is.
    floor, top = (low, high) if bounded else (start, max(high, full))
    step = _reached_top(reward, floor, top, limits.solved) if bounded or highs is not reward else None
    heldout = _best_heldout(history, step or reward.steps[-reward.window], full, low, span)
    if heldout and heldout[0] < LOW:
        return Progress(span, gain, doubt=f"the best held-out score, {heldout[1]}, is low: the reward may be hacked")
    behind = _sources_behind(history)
    if stuck := [text for learning, text in behind if not learning]:
        return Progress(span, gain, rising, doubt=f"the reward on {stuck[0]}, and is not rising")
    if behind:
        return Progress(span, gain, "a source's reward is still rising")
    if step is None:
        return Progress(span, gain, "the reward is near the top of its range")
    scores = f"The mean reward rose from {start:.3g} to {now:.3g}."
    scores += f" The held-out score is {heldout[1]}." if heldout else ""
    return Progress(span, gain, "the reward is at its top", Solved(step, int(reward.steps[-1]), scores))


def _reached_top(reward: Series, floor: float, top: float, solved: float) -> int | None:
    """The step from which the reward has stood at least halfway between `solved` and its top."""
    near, bar = (floor + share * (top - floor) for share in (solved, (1 + solved) / 2))
    if len(reward) <= reward.window or reward.mean[-1] < bar - min(reward.margin, bar - near) / 2:
        return None
    # A dip does not start the count again, unless it goes below `solved`.
    since = int(np.flatnonzero(reward.mean < near).max(initial=0))
    reached = np.flatnonzero(reward.mean[since:] >= bar)
    if not len(reached):
        return None
    first = max(since + int(reached[0]) - reward.window + 1, 0)  # The trailing mean lags.
    return int(reward.steps[first + int((reward.values[first:] >= bar).argmax())])


def _best_heldout(history: History, since: float, full: float, low: float, span: float) -> tuple[float, str] | None:
    """The best score since that step, as a share of its range and in words. One hard set among others is no sign."""
    scores = []
    for name in history.names("eval.", ".reward_mean"):
        series = history.optional(name, least=1)
        if series and series.steps[-1] >= since:
            score, bounded = float(series.values[-1]), series.values.min() >= 0 and series.values.max() <= full
            which = one_line(name.removeprefix("eval.").removesuffix(".reward_mean"), 60)
            scores.append((score / full if bounded else (score - low) / span, f"{score:.3g} on {which}"))
    return max(scores, default=None)


def _sources_behind(history: History) -> list[tuple[bool, str]]:
    """For each source whose reward is low: whether it is still learning, and its name and reward in words."""
    behind = []
    for name in history.names(REWARD):
        if series := history.optional(name, least=MIN_SOURCE_VALUES):
            low, high = reward_range(float(series.values.min()), float(series.values.max()))
            count = min(len(series) // 2, SOURCE_WINDOW)
            before, now = series.values[-2 * count : -count].mean(), series.values[-count:].mean()
            if now - low < LOW * (high - low):
                learning = now - before >= history.limits.progress * (high - low)
                behind.append((learning, f"{one_line(name.removeprefix(REWARD), 60)} is {now:.3g}"))
    return behind
