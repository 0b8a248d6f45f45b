"""One step's updates, for any algorithm. Every trainer rank runs this on the whole batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from relax.algorithms import parts, statistics
from relax.algorithms.advantages import with_returns
from relax.algorithms.interface import LossInputs
from relax.algorithms.losses import PROPORTIONAL_TO_ADVANTAGE
from relax.algorithms.objective import Objective
from relax.algorithms.schedules import learning_rates
from relax.algorithms.updates import plan_updates, with_field
from relax.config.settings import Settings
from relax.errors import RelaxError
from relax.sample import Batch, TrainResult

if TYPE_CHECKING:
    from relax.backends.protocols import Trainer

Metrics = dict[str, Any]


def train_step(
    trainer: Trainer, batch: Batch, settings: Settings, step: int, kl_scale: float = 1.0, critic: Trainer | None = None
) -> TrainResult:
    rates, settings = learning_rates(settings, step), settings.for_step(step)
    if not settings.algorithm_spec.use_rollout:
        return TrainResult(_learn_from_examples(trainer, batch, settings, rates), [0.0] * len(batch))
    own, metrics = _prepared(trainer, critic, [t for t in batch if not t.is_example], settings, kl_scale)
    if critic:
        metrics |= _train_critic(critic, own, settings, step)
    if not critic or step > settings.sft_warmup_steps + settings.num_critic_only_steps:
        metrics |= _train_policy(trainer, own, [t for t in batch if t.is_example], settings, kl_scale, rates)
    advantages = iter([float(np.mean(t.fields.get("advantages", 0))) for t in own])
    return TrainResult(metrics, [0.0 if t.is_example else next(advantages) for t in batch])


def _prepared(
    trainer: Trainer, critic: Trainer | None, batch: Batch, settings: Settings, kl_scale: float
) -> tuple[Batch, Metrics]:
    """Adds the reference's log-probs, the KL penalty and the critic's values, and then the advantages."""
    if not batch:
        raise RelaxError(f"the sample strategy drew no rollouts, which {settings.algorithm} trains on.")
    metrics: Metrics = {}
    if any("rollout_log_probs" not in t.fields for t in batch):  # A user's generate function may leave them out.
        if settings.mask_offpolicy_in_partial_rollout:
            raise RelaxError("--mask-offpolicy-in-partial-rollout needs each sample's rollout_log_probs.")
        ours = trainer.log_probs(batch)
        given = [t.fields.get("rollout_log_probs", values) for t, values in zip(batch, ours, strict=True)]
        batch = with_field(batch, "rollout_log_probs", given)
    if settings.needs_reference:
        batch = with_field(batch, "ref_log_probs", trainer.log_probs(batch, reference=True))
        metrics |= statistics.kl_metrics(batch, settings)
    if settings.kl_coef:
        estimate, coef = parts.part(settings, "kl_penalty_type"), kl_scale * settings.kl_coef
        gaps = [torch.from_numpy(t.fields["rollout_log_probs"] - t.fields["ref_log_probs"]) for t in batch]
        batch = with_field(batch, "kl_penalty", [coef * estimate(gap).numpy() for gap in gaps])
    if critic:
        batch = [with_returns(t, settings) for t in with_field(batch, "values", critic.log_probs(batch))]
    if settings.algorithm_spec.use_advantage:
        function = parts.part(settings, "advantage_fn")
        advantages = parts.call(function, settings, {"batch": batch})
        try:
            batch = with_field(batch, "advantages", advantages)
        except (ValueError, TypeError):
            raise RelaxError(
                f"the advantage function {function.__name__} must return, for each of the {len(batch)} trajectories, "
                "a number or an array over its targets."
            ) from None
        metrics |= statistics.advantage_metrics(advantages)
    return batch, metrics


def _with_a_gradient(update: Batch, settings: Settings) -> Batch:
    """Drops the trajectories with advantage 0, if they would have no gradient.

    One trajectory always stays, so that Adam takes its step and the engine's log-probs are still checked.
    """
    proportional = parts.part(settings, "policy_loss") in PROPORTIONAL_TO_ADVANTAGE
    other_terms = settings.use_kl_loss or settings.entropy_coef
    if not proportional or other_terms or not settings.algorithm_spec.can_balance_batch:
        return update
    kept = [t for t in update if t.is_example or t.fields["advantages"].any()]
    return kept if any(not t.is_example for t in kept) or update[0].is_example else update[:1] + kept


def _train_policy(
    trainer: Trainer, own: Batch, experts: Batch, settings: Settings, kl_scale: float, rates: list[float]
) -> Metrics:
    if experts:
        for name in own[0].fields:
            experts = with_field(experts, name, np.zeros(len(experts)))
        own = with_field(own, "expert", np.zeros(len(own)))
        experts = with_field(experts, "expert", np.ones(len(experts)))
    # The first update runs on the weights that the step began with, so it yields its own old log-probs.
    first, *later = (_with_a_gradient(update, settings) for update in plan_updates(own, experts, settings))
    later = [with_field(part, "old_log_probs", trainer.log_probs(part)) for part in later]
    objective = Objective(settings, kl_scale)
    updates = [trainer.update(part, objective, lr) for part, lr in zip([first, *later], rates, strict=False)]
    planned = [with_field(first, "old_log_probs", updates[0].log_probs), *later]
    for _ in range(settings.ppo_epochs - 1):
        updates += [trainer.update(part, objective, lr) for part, lr in zip(planned, rates, strict=False)]
    metrics = statistics.update_metrics(updates, settings.clip_grad) | {"lr": rates[len(planned) - 1]}
    trained = [t for part in planned for t in part]
    return metrics | statistics.policy_metrics(own, trained, updates[-len(planned) :], settings)


def _train_critic(critic: Trainer, batch: Batch, settings: Settings, step: int) -> Metrics:
    own = settings.for_critic()
    rates, objective = learning_rates(own, step), Objective(own)
    planned = plan_updates(batch, [], settings)
    for _ in range(settings.ppo_epochs):
        updates = [critic.update(part, objective, rate) for part, rate in zip(planned, rates, strict=False)]
    return statistics.critic_metrics([t for part in planned for t in part], updates, settings)


def _with_reference(trainer: Trainer, batch: Batch, settings: Settings) -> Batch:
    if not settings.needs_reference:
        return batch
    return with_field(batch, "ref_log_probs", trainer.log_probs(batch, reference=True))


def _learn_from_examples(trainer: Trainer, batch: Batch, settings: Settings, rates: list[float]) -> Metrics:
    planned = plan_updates(_with_reference(trainer, batch, settings), [], settings)
    updates = [trainer.update(part, Objective(settings), lr) for part, lr in zip(planned, rates, strict=False)]
    trained, outputs = [t for part in planned for t in part], [x for update in updates for x in update.log_probs]
    metrics = statistics.update_metrics(updates, settings.clip_grad) | {"lr": rates[len(updates) - 1]}
    return metrics | statistics.pair_metrics(trained, outputs, settings)


def assess(trainer: Trainer, batch: Batch, settings: Settings) -> Metrics:
    """The loss on held-out examples, and the share of their pairs that the model ranks correctly."""
    settings = settings.replace(global_batch_size=None, entropy_coef=0.0)
    (batch,) = plan_updates(_with_reference(trainer, batch, settings), [], settings)
    outputs = trainer.log_probs(batch)
    joined = torch.from_numpy(np.concatenate(outputs))
    loss = Objective(settings)(LossInputs.of(batch, joined, torch.zeros_like(joined)))
    return {"loss": float(loss)} | statistics.pair_metrics(batch, outputs, settings)
