"""The rewards stop telling good responses from bad."""

import numpy as np

from relax.doctor.detectors.verdict import level_in, make_finding
from relax.doctor.findings import Finding
from relax.doctor.history import CannotJudge, History
from relax.doctor.series import Series, Stretch

NO_SPREAD = 1e-7
NEARLY_ALL = 0.95
MIN_COMPARED, MAX_COMPARED = 4, 60  # A live doctor keeps a run's first 60 steps without downsampling.


def degenerate_groups(history: History) -> Finding | None:
    if history.number("n_samples_per_prompt") == 1:
        raise CannotJudge("a group has one sample")
    uniform = history.series("zero_variance_group_frac")
    # On a hard task, many early groups fail entirely. So only a rise, or a share near 1, is a fault.
    limit = max(history.limits.uniform_groups, min(uniform.baseline + 0.3, NEARLY_ALL))
    stretch = uniform.stretch((uniform.mean - uniform.margin >= limit) | (uniform.mean >= max(limit, NEARLY_ALL)))
    if stretch is None:
        return None
    now = float(uniform.mean[stretch.focus])
    return make_finding(
        uniform,
        stretch,
        uniform.onset(stretch),
        f"In {now:.0%} of groups every response gets the same reward, so those groups teach nothing.",
        critical=now >= NEARLY_ALL,
        threshold=limit,
        benign=history.progress.benign,
        also=(history.optional("reward_mean"),),
    )


def _vanished(spread: Series, share_left: float) -> tuple[Stretch | None, float]:
    """Where a standard deviation has collapsed, and the limit there. Uses the mean, as sparse rewards often give 0."""
    limit = np.maximum(share_left * np.maximum.accumulate(spread.level), NO_SPREAD)
    stretch = spread.stretch(spread.mean < limit)
    return stretch, float(limit[stretch.focus if stretch else -1])


def advantage_collapse(history: History) -> Finding | None:
    spread = history.series("adv_std")
    stretch, limit = _vanished(spread, history.limits.advantage_left)
    if stretch is None:
        return None
    return make_finding(
        spread,
        stretch,
        spread.onset(stretch, rising=False),
        f"The advantages have a spread of {level_in(spread, stretch):.3g}, which leaves next to no policy gradient.",
        critical=spread.mean[stretch.focus] < limit / 2,
        threshold=limit,
        benign=history.progress.benign,
        also=(history.optional("adv_zero_frac"),),
    )


def reward_std_death(history: History) -> Finding | None:
    spread, reward = history.series("reward_std"), history.optional("reward_mean")
    stretch, limit = _vanished(spread, history.limits.reward_std_left)
    if stretch is None:
        return None
    about = f", about {reward.level[reward.at(spread.steps[stretch.focus])]:.3g}" if reward else ""
    return make_finding(
        spread,
        stretch,
        spread.onset(stretch, rising=False),
        f"Every response gets nearly the same reward{about}, so there is nothing to learn from.",
        critical=spread.mean[stretch.focus] < limit / 2,
        threshold=limit,
        benign=history.progress.benign,
        also=(reward,),
    )


def unmoved_reward(history: History) -> str | None:
    """Returns a note if the reward has not risen. It is not a finding, since the run may only be short."""
    reward = history.optional("reward_mean", least=4 * MIN_COMPARED)
    if reward is None or history.progress.benign or history.settings.get("debug_rollout_only"):
        return None
    part = min(len(reward) // 4, MAX_COMPARED)
    first, last = reward.values[:part], reward.values[-part:]
    noise = np.hypot(reward.derive(first).noise, reward.derive(last).noise)
    if last.mean() - first.mean() > 2 * noise / part**0.5:
        return None
    return (
        f"The mean reward has not risen by more than its noise: {first.mean():.3g} over the first {part} steps, "
        f"and {last.mean():.3g} over the last {part}."
    )
