"""The metrics of a step's training, computed the same way for every trainer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from relax.algorithms.kl import ESTIMATORS
from relax.config.core import AlgorithmSettings
from relax.sample import Batch, Floats

if TYPE_CHECKING:
    from relax.backends.protocols import Update

KL_BINS = 8


def _field(batch: Batch, name: str) -> Floats:
    return np.concatenate([t.fields[name] for t in batch])


def of_advantages(advantages: NDArray[np.float64]) -> dict[str, float]:
    return {
        "adv_mean": float(advantages.mean()),
        "adv_std": float(advantages.std()),
        "adv_zero_frac": float((advantages == 0).mean()),
    }


def of_reference(batch: Batch, estimator: str) -> dict[str, Any]:
    """The KL of the sampling policy. `kl_positional` is its mean in each eighth of a response."""
    difference = _field(batch, "rollout_log_probs") - _field(batch, "ref_log_probs")
    kl = ESTIMATORS[estimator](torch.from_numpy(difference)).numpy()
    bins = np.concatenate([np.arange(len(t.targets)) * KL_BINS // len(t.targets) for t in batch])
    counts = np.bincount(bins, minlength=KL_BINS)
    positional = np.bincount(bins, kl, KL_BINS) / np.where(counts, counts, np.nan)
    return {"kl_mean": float(kl.mean()), "kl_max": float(kl.max()), "kl_positional": positional.tolist()}


def of_ratios(trained: Batch, log_probs: list[Floats], settings: AlgorithmSettings) -> dict[str, float]:
    """How far the policy moved within the step, and how far the engine's log-probs lie from the trainer's."""
    old, advantages = _field(trained, "old_log_probs"), _field(trained, "advantages")
    low, high = settings.clip_range
    with np.errstate(all="ignore"):
        ratio = np.exp(np.concatenate(log_probs) - old)
        mismatch = old - _field(trained, "rollout_log_probs")
        importance = np.exp(mismatch)
        metrics = {
            "ratio_mean": ratio.mean(),
            "ratio_p95": np.quantile(ratio, 0.95),
            "clip_fraction": (((ratio > high) & (advantages > 0)) | ((ratio < low) & (advantages < 0))).mean(),
            "mismatch_kl": (importance - 1 - mismatch).mean(),
        }
    if settings.use_tis:
        metrics["tis_weight_mean"] = importance.mean()
        metrics["tis_clip_fraction"] = ((importance > settings.tis_clip) | (importance < settings.tis_clip_low)).mean()
    gap = np.abs(mismatch[np.concatenate([np.arange(len(t.targets)) >= t.on_policy_from for t in trained])])
    if len(gap):
        metrics |= {"logprob_gap_max": gap.max(), "logprob_gap_mean": gap.mean()}
    return {name: float(value) for name, value in metrics.items()}


def of_updates(updates: list[Update], batch: Batch, trained: Batch, clip: float) -> dict[str, float]:
    sampled, sampled_and_trained = _field(batch, "rollout_log_probs"), _field(trained, "rollout_log_probs")
    # For tokens that needed no pass, the sampled token's surprise stands in: its expectation is the entropy.
    entropy = sum(float(values.sum()) for update in updates for values in update.entropy)
    entropy -= float(sampled.sum(dtype=np.float64) - sampled_and_trained.sum(dtype=np.float64))
    norms = [update.grad_norm for update in updates]
    norm = sum(norms) / len(norms)
    return {
        "loss": sum(update.loss for update in updates) / len(updates),
        "entropy_mean": entropy / len(sampled),
        "logprob_mean": float(sampled.mean()),
        "grad_norm": norm,
        "grad_norm_post_clip": sum(min(n, clip) for n in norms) / len(norms) if clip and math.isfinite(norm) else norm,
        "nan_count": sum(map(math.isnan, norms)),
        "inf_count": sum(map(math.isinf, norms)),
        "weight_update_ratio": sum(update.weight_update_ratio for update in updates) / len(updates),
        "trained_tokens": len(sampled_and_trained),
    }
