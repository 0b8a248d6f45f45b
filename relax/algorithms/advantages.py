"""How much better each sample is than the others of its group."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

EPSILON = 1e-6


def members(groups: ArrayLike) -> list[NDArray[np.intp]]:
    """The indices of each group's samples. Groups may differ in size."""
    ids = np.asarray(groups)
    order = np.argsort(ids, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)


def all_equal(rewards: NDArray[np.float64]) -> bool:
    """Rounding residue is no signal: dividing by its tiny deviation would make it look like one."""
    return bool(np.ptp(rewards) <= EPSILON * np.abs(rewards).max())


def group_relative(rewards: ArrayLike, groups: ArrayLike, *, scale: bool = True) -> NDArray[np.float64]:
    """Rewards less their group's mean, over its sample standard deviation if `scale`. A group of one gets 0."""
    values = np.asarray(rewards, np.float64)
    advantages = np.zeros_like(values)
    for indices in members(groups):
        group = values[indices]
        if not all_equal(group):
            advantages[indices] = (group - group.mean()) / (group.std(ddof=1) + EPSILON if scale else 1)
    return advantages
