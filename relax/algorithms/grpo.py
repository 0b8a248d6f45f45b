"""GRPO: one step's updates, from scored trajectories. Every trainer rank runs this on the whole batch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from relax.algorithms import statistics
from relax.algorithms.advantages import group_relative
from relax.algorithms.losses import PolicyLoss
from relax.algorithms.schedules import learning_rate
from relax.config.settings import Settings
from relax.sample import Batch, Floats, Lesson

if TYPE_CHECKING:
    from relax.backends.protocols import Trainer, Update


def _with(batch: Batch, name: str, values: Any) -> Batch:
    """Adds a field, from one array or one number a trajectory."""
    return [
        replace(t, fields=t.fields | {name: np.broadcast_to(np.asarray(value, np.float32), t.targets.shape)})
        for t, value in zip(batch, values, strict=True)
    ]


def _plan_updates(batch: Batch, settings: Settings) -> list[Batch]:
    """Splits the step into updates, gives each token its share of one, and drops what cannot affect its gradient."""
    only_advantages = not (settings.use_kl_loss or settings.entropy_coef)
    updates = []
    for indices in np.array_split(np.arange(len(batch)), min(settings.updates_per_step, len(batch))):
        part = [batch[index] for index in indices]
        lengths = np.array([len(t.targets) for t in part])
        per_token = settings.calculate_per_token_loss
        part = _with(part, "weights", np.full(len(part), 1 / lengths.sum()) if per_token else 1 / (lengths * len(part)))
        # One trajectory always stays, so that Adam takes its step and the engine's log-probs are still checked.
        updates.append([t for t in part if t.fields["advantages"][0] or not only_advantages] or part[:1])
    return updates


def train_step(trainer: Trainer, batch: Batch, settings: Settings, step: int, kl_scale: float = 1.0) -> Lesson:
    rewards = np.array([t.reward for t in batch])
    metrics: dict[str, Any] = {}
    if settings.needs_reference:
        batch = _with(batch, "ref_log_probs", trainer.log_probs(batch, reference=True))
        metrics |= statistics.of_reference(batch, settings.kl_loss_type)
    if settings.kl_coef:
        summed_kl = [(t.fields["rollout_log_probs"] - t.fields["ref_log_probs"]).sum() for t in batch]
        rewards = rewards - kl_scale * settings.kl_coef * np.array(summed_kl)
    advantages = group_relative(rewards, [t.group for t in batch], scale=not settings.disable_grpo_std_normalization)
    batch = _with(batch, "advantages", advantages)

    # The first update runs on the weights that the step began with, so it yields its own old log-probs.
    first, *later = _plan_updates(batch, settings)
    later = [_with(part, "old_log_probs", trainer.log_probs(part)) for part in later]
    updates: list[Update] = []
    rates = []
    for number, part in enumerate([first, *later], start=(step - 1) * settings.updates_per_step):
        rates.append(learning_rate(settings, number, settings.num_rollout * settings.updates_per_step))
        updates.append(trainer.update(part, PolicyLoss(settings, kl_scale), rates[-1]))

    trained = _with(first, "old_log_probs", updates[0].log_probs) + [t for part in later for t in part]
    log_probs: list[Floats] = [values for update in updates for values in update.log_probs]
    metrics |= statistics.of_advantages(advantages) | statistics.of_ratios(trained, log_probs, settings)
    metrics |= statistics.of_updates(updates, batch, trained, settings.clip_grad) | {"lr": rates[-1]}
    return Lesson(metrics, advantages.tolist())
