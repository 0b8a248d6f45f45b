"""Advantage functions. In the formulas, r is a sample's reward minus its KL penalty, and n is its group's size.

An advantage function takes the step's trajectories, and returns a number for each, or an array over its targets.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relax.config.settings import Settings
from relax.sample import Batch, Trajectory

Values: TypeAlias = NDArray[np.float64]

EPSILON = 1e-6


def members(groups: ArrayLike) -> list[NDArray[np.intp]]:
    """The indices of each group's samples. Groups may differ in size."""
    ids = np.asarray(groups)
    order = np.argsort(ids, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)


def all_equal(rewards: NDArray[np.float64]) -> bool:
    """Whether the rewards differ only by rounding error, which dividing by its tiny deviation would amplify."""
    return bool(np.ptp(rewards) <= EPSILON * np.abs(rewards).max())


def sample_numbers(batch: Batch) -> NDArray[np.intp]:
    """Numbers the samples from 0. The trajectories of one episode get one number."""
    numbers: dict[object, int] = {}
    keys = [("alone", place) if t.sample is None else t.sample for place, t in enumerate(batch)]
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def by_group(batch: Batch, function: Callable[[Values], ArrayLike]) -> Values:
    """Computes advantages by calling `function` on each group's rewards, minus any KL penalty.

    A group of one, or of equal rewards, gets 0.
    """
    numbers = sample_numbers(batch)
    firsts = [batch[index] for index in np.unique(numbers, return_index=True)[1]]
    penalties = np.bincount(numbers, [np.sum(t.fields.get("kl_penalty", 0), dtype=np.float64) for t in batch])
    rewards, advantages = np.array([t.reward for t in firsts]) - penalties, np.zeros(len(firsts))
    for indices in members([t.group for t in firsts]):
        if not all_equal(rewards[indices]):
            advantages[indices] = function(rewards[indices])
    return advantages[numbers]


def group_relative(batch: Batch, settings: Settings) -> Values:
    """GRPO: A = (r - mean(r)) / (std(r) + 1e-6) within the group, or r - mean(r) without std normalisation."""
    if settings.disable_grpo_std_normalization:
        return by_group(batch, lambda rewards: rewards - rewards.mean())
    return by_group(batch, lambda rewards: (rewards - rewards.mean()) / (rewards.std(ddof=1) + EPSILON))


def leave_one_out(batch: Batch) -> Values:
    """RLOO: A = r - (sum(r) - r) / (n - 1), the reward minus the mean of the group's other rewards."""
    return by_group(batch, lambda rewards: rewards - (rewards.sum() - rewards) / (len(rewards) - 1))


def opmd(batch: Batch, settings: Settings) -> Values:
    """A = r - mean(r), or with the log-average-exp baseline, A = r - tau * log(mean(exp(r / tau)))."""
    if settings.opmd_baseline == "mean":
        return by_group(batch, lambda rewards: rewards - rewards.mean())
    tau = settings.opmd_tau
    return by_group(batch, lambda rewards: rewards - tau * (np.logaddexp.reduce(rewards / tau) - np.log(len(rewards))))


def _token_rewards(trajectory: Trajectory) -> Values:
    rewards = np.zeros(len(trajectory.targets)) - trajectory.fields.get("kl_penalty", 0)
    rewards[-1] += trajectory.reward
    return rewards


def _discounted_sums(values: Values, factor: float) -> Values:
    """sums[t] = values[t] + factor * values[t + 1] + factor^2 * values[t + 2] + ..."""
    sums, reach = values.copy(), 1
    while reach < len(sums):  # Each round doubles how far ahead a sum reaches.
        sums[:-reach] += factor**reach * sums[reach:]
        reach *= 2
    return sums


def _whitened(arrays: list[Values]) -> list[Values]:
    joined = np.concatenate(arrays)
    if all_equal(joined):
        return [np.zeros_like(array) for array in arrays]
    mean, deviation = joined.mean(), np.sqrt(joined.var(ddof=1) + 1e-8)
    return [(array - mean) / deviation for array in arrays]


def _gae(trajectory: Trajectory, settings: Settings) -> Values:
    """A[t] = sum over k of (gamma * lambda)^k * delta[t + k], where delta[t] = r[t] + gamma * V[t + 1] - V[t].

    t counts only the targets, so a tool's output is part of one transition.
    """
    values = trajectory.fields["values"].astype(np.float64)
    td_errors = _token_rewards(trajectory) + settings.gamma * np.append(values[1:], 0) - values
    return _discounted_sums(td_errors, settings.gamma * settings.lambd)


def gae(batch: Batch, settings: Settings) -> list[Values]:
    """PPO: generalised advantage estimates, whitened over all the tokens of the batch."""
    return _whitened([_gae(trajectory, settings) for trajectory in batch])


def with_returns(trajectory: Trajectory, settings: Settings) -> Trajectory:
    """Adds the critic's regression targets: returns = GAE + values."""
    returns = _gae(trajectory, settings) + trajectory.fields["values"]
    return replace(trajectory, fields=trajectory.fields | {"returns": returns.astype(np.float32)})


def whitened_returns(batch: Batch, settings: Settings) -> list[Values]:
    """REINFORCE++: A[t] = sum over k of gamma^k * r[t + k], whitened over all the tokens of the batch."""
    return _whitened([_discounted_sums(_token_rewards(trajectory), settings.gamma) for trajectory in batch])


def teacher_gap(batch: Batch) -> list[Any]:
    """A = teacher's log-prob - policy's log-prob, which is minus each token's reverse KL to the teacher."""
    return [t.fields["ref_log_probs"] - t.fields["rollout_log_probs"] for t in batch]


ADVANTAGES: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (group_relative, leave_one_out, opmd, gae, whitened_returns, teacher_gap)
}
COMPARE_WITHIN_A_GROUP = (group_relative, leave_one_out, opmd)
