"""Splits a step's batch into updates, and gives each token its weight in the loss."""

from dataclasses import replace
from typing import Any

import numpy as np

from relax.algorithms.advantages import members, sample_numbers
from relax.config.settings import Settings
from relax.sample import Batch


def with_field(batch: Batch, name: str, values: Any) -> Batch:
    """Adds a field, from one array or one number per trajectory."""
    return [
        replace(t, fields=t.fields | {name: np.broadcast_to(np.asarray(value, np.float32), t.targets.shape)})
        for t, value in zip(batch, values, strict=True)
    ]


def with_weights(batch: Batch, settings: Settings, total: float = 1.0) -> Batch:
    if not batch:
        return batch
    numbers = sample_numbers(batch)
    masked = [t.on_policy_from * (settings.mask_offpolicy_in_partial_rollout and not t.is_example) for t in batch]
    lengths = np.bincount(numbers, [len(t.targets) - count for t, count in zip(batch, masked, strict=True)])
    divisors = {
        "sample": lengths * len(lengths),
        "token": np.full_like(lengths, lengths.sum()),
        "constant": np.full_like(lengths, len(lengths) * settings.longest_response),
    }
    weights = list(total / np.maximum(divisors[settings.aggregation][numbers], 1))
    for index in np.flatnonzero(masked):
        weights[index] = weights[index] * (np.arange(len(batch[index].targets)) >= masked[index])
    return with_field(batch, "weights", weights)


def _split(batch: Batch, settings: Settings, count: int) -> list[Batch]:
    """Never splits a sample's trajectories, nor a group that the algorithm needs in one piece."""
    keep_groups = not settings.algorithm_spec.can_balance_batch
    keys = [t.group for t in batch] if keep_groups else sample_numbers(batch)
    units = [[batch[index] for index in indices] for indices in members(keys)] if batch else []
    if keep_groups:
        units = [[replace(t, bound=place > 0) for place, t in enumerate(unit)] for unit in units]
    return [[t for index in part for t in units[index]] for part in np.array_split(np.arange(len(units)), count)]


def plan_updates(own: Batch, experts: Batch, settings: Settings) -> list[Batch]:
    """Expert rows are spread over the updates, and normalised separately from the rollouts."""
    count, mu = settings.updates_per_step, settings.mix_mu if experts else 0.0
    pairs = zip(_split(own, settings, count), _split(experts, settings, count), strict=True)
    updates = [with_weights(ours, settings, 1 - mu) + with_weights(theirs, settings, mu) for ours, theirs in pairs]
    return list(filter(None, updates))
