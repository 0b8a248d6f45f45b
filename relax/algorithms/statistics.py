"""The metrics of a step's training, computed the same way for every trainer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from relax.algorithms import parts
from relax.algorithms.advantages import members, sample_numbers
from relax.config.settings import Settings
from relax.sample import Batch, Floats

if TYPE_CHECKING:
    from relax.backends.protocols import Update

KL_BINS = 8
MAX_RANKED_TOGETHER = 2048


def _field(batch: Batch, name: str) -> Floats:
    return np.concatenate([t.fields[name] for t in batch])


@np.errstate(invalid="ignore", over="ignore")  # The bad step is reported, and NumPy need not warn as well.
def advantage_metrics(advantages: Any) -> dict[str, float]:
    """The statistics are over samples, or over tokens if each token has its own advantage."""
    values = np.concatenate([np.atleast_1d(np.asarray(each, np.float64)) for each in advantages])
    return {
        "adv_mean": float(values.mean()),
        "adv_std": float(values.std()),
        "adv_zero_frac": float((values == 0).mean()),
    }


def kl_metrics(batch: Batch, settings: Settings) -> dict[str, Any]:
    """The KL of the sampling policy. `kl_positional` is its mean in each eighth of a response."""
    difference = _field(batch, "rollout_log_probs") - _field(batch, "ref_log_probs")
    if settings.teacher_load:  # It has its own name, since a large KL to a teacher does not mean divergence.
        return {"teacher_kl": float(difference.mean())}
    kl = parts.part(settings, "kl_loss_type")(torch.from_numpy(difference)).numpy()
    bins = np.concatenate([np.arange(len(t.targets)) * KL_BINS // len(t.targets) for t in batch])
    counts = np.bincount(bins, minlength=KL_BINS)
    positional = np.bincount(bins, kl, KL_BINS) / np.where(counts, counts, np.nan)
    return {"kl_mean": float(kl.mean()), "kl_max": float(kl.max()), "kl_positional": positional.tolist()}


def _ratio_metrics(trained: Batch, log_probs: list[Floats], settings: Settings) -> dict[str, float]:
    """The ratio that the loss used, and how far the engine's log-probs lie from the trainer's."""
    old, sampled = _field(trained, "old_log_probs"), _field(trained, "rollout_log_probs")
    advantages = _field(trained, "advantages") if "advantages" in trained[0].fields else 0
    low, high = settings.clip_range
    with np.errstate(all="ignore"):
        log_ratio = np.concatenate(log_probs) - (sampled if settings.use_rollout_logprobs else old)
        ratio, mismatch = np.exp(log_ratio), old - sampled
        importance = np.exp(mismatch)
        clipped = ratio
        if (name := getattr(parts.part(settings, "policy_loss"), "__name__", "")) in ("gspo", "sequence_clipped"):
            lengths = [len(t.targets) for t in trained]
            sums = np.add.reduceat(log_ratio, np.cumsum([0, *lengths[:-1]]))
            clipped = np.repeat(np.exp(sums / lengths if name == "gspo" else sums), lengths)
        metrics = {
            "ratio_mean": ratio.mean(),
            "ratio_p95": np.quantile(ratio, 0.95),
            "clip_fraction": (((clipped > high) & (advantages > 0)) | ((clipped < low) & (advantages < 0))).mean(),
            "mismatch_kl": (importance - 1 - mismatch).mean(),
        }
    if settings.use_tis:
        metrics["tis_weight_mean"] = importance.mean()
        metrics["tis_clip_fraction"] = ((importance > settings.tis_clip) | (importance < settings.tis_clip_low)).mean()
    gap = np.abs(mismatch[np.concatenate([np.arange(len(t.targets)) >= t.on_policy_from for t in trained])])
    if len(gap):
        metrics |= {"logprob_gap_max": gap.max(), "logprob_gap_mean": gap.mean()}
    return {name: float(value) for name, value in metrics.items()}


def policy_metrics(sampled: Batch, trained: Batch, updates: list[Update], settings: Settings) -> dict[str, float]:
    """`trained` holds the sampled trajectories that needed a forward pass, and any expert rows."""
    log_probs = [values for update in updates for values in update.log_probs]
    entropies = [values for update in updates for values in update.entropy]
    own = [index for index, trajectory in enumerate(trained) if not trajectory.is_example]
    rollout_log_probs, forwarded = _field(sampled, "rollout_log_probs"), [trained[index] for index in own]
    # Tokens without a forward pass use -log p of the sampled token, whose expectation is the entropy.
    entropy = sum(float(entropies[index].sum()) for index in own)
    entropy -= float(
        rollout_log_probs.sum(dtype=np.float64) - _field(forwarded, "rollout_log_probs").sum(dtype=np.float64)
    )
    metrics = {"entropy_mean": entropy / len(rollout_log_probs), "logprob_mean": float(rollout_log_probs.mean())}
    if experts := [values for t, values in zip(trained, log_probs, strict=True) if t.is_example]:
        metrics["expert_loss"] = -float(np.concatenate(experts).mean())
    return metrics | _ratio_metrics(forwarded, [log_probs[index] for index in own], settings)


def update_metrics(updates: list[Update], clip: float) -> dict[str, float]:
    norms = [update.grad_norm for update in updates]
    norm = sum(norms) / len(norms)
    return {
        "loss": sum(update.loss for update in updates) / len(updates),
        "grad_norm": norm,
        "grad_norm_post_clip": sum(min(n, clip) for n in norms) / len(norms) if clip and math.isfinite(norm) else norm,
        "nan_count": sum(map(math.isnan, norms)),
        "inf_count": sum(map(math.isinf, norms)),
        "weight_update_ratio": sum(update.weight_update_ratio for update in updates) / len(updates),
        "trained_tokens": sum(len(values) for update in updates for values in update.log_probs),
    }


@np.errstate(invalid="ignore", over="ignore")
def critic_metrics(batch: Batch, updates: list[Update], settings: Settings) -> dict[str, float]:
    old, returns = _field(batch, "values"), _field(batch, "returns")
    new = np.concatenate([values for update in updates for values in update.log_probs])
    clipped_values = old + np.clip(new - old, -settings.value_clip, settings.value_clip)
    totals = update_metrics(updates, settings.clip_grad)
    metrics = {
        "value_loss": totals["loss"],
        "value_grad_norm": totals["grad_norm"],
        "value_mean": float(old.mean()),
        "value_clip_fraction": float((np.abs(clipped_values - returns) > np.abs(new - returns) + 1e-6).mean()),
    }
    if returns.var() > 1e-12:
        metrics["value_explained_variance"] = float(1 - (returns - old).var() / returns.var())
    return metrics


def _ranked_margins(batch: Batch, outputs: Floats) -> Floats:
    """Output margins of all pairs with different scores: within a prompt, or across prompts if there are none."""
    scores, margins = _field(batch, "scores"), np.empty(0, np.float32)
    for prompts in ([t.prompt_id for t in batch], np.arange(len(batch)) // MAX_RANKED_TOGETHER):
        if not len(margins):
            sets = (indices[:MAX_RANKED_TOGETHER] for indices in members(prompts))
            margins = np.concatenate([(outputs[i, None] - outputs[i])[scores[i, None] > scores[i]] for i in sets])
    return margins


def pair_metrics(batch: Batch, outputs: list[Floats], settings: Settings) -> dict[str, float]:
    """The share of pairs that are ranked correctly, and their mean margin. A tie counts as half."""
    if "scores" in batch[0].fields:
        margins = _ranked_margins(batch, np.concatenate(outputs))
    elif settings.algorithm_spec.schemas[0] == "pairs":
        each = [(x - t.fields.get("ref_log_probs", 0)).sum() for t, x in zip(batch, outputs, strict=True)]
        sums = np.bincount(sample_numbers(batch), each)
        margins = (sums[::2] - sums[1::2]) * (1 if settings.algorithm_spec.trains_scorer else settings.dpo_beta)
    else:
        return {}
    if not len(margins):
        return {}
    right = np.where(np.abs(margins) < 1e-5, 0.5, margins > 0)
    return {"pair_accuracy": float(right.mean()), "pair_margin": float(margins.mean()), "pairs": len(margins)}
