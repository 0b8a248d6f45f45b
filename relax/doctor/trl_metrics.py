"""Converts a TRL trainer's settings, metrics and samples to Relax's names."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from relax.record.layout import Row, plain

_NAMES = {
    "learning_rate": "lr",
    "eval_runtime": "eval_time_s",
    "reward": "reward_mean",
    "kl": "kl_mean",
    "entropy": "entropy_mean",
    "frac_reward_zero_std": "zero_variance_group_frac",
    "clip_ratio/region_mean": "clip_fraction",
    "completions/mean_length": "completion_len_mean",
    "completions/max_length": "completion_len_max",
    "completions/clipped_ratio": "truncation_rate",
    "sampling/sampling_logp_difference/mean": "logprob_gap_mean",
    "sampling/sampling_logp_difference/max": "logprob_gap_max",
}
_NGRAM = 4


def settings_of(trainer: Any) -> Row:
    config = getattr(trainer.model, "config", None)
    named = {"trainer": type(trainer).__name__, "model_name": getattr(config, "name_or_path", "")}
    return named | plain(trainer.args.to_dict())


def translate(logs: Mapping[str, Any]) -> Row:
    """Renames the metrics that we have a name for. The others keep TRL's."""
    metrics: Row = {}
    for name, value in plain(logs).items():
        if not isinstance(value, int | float) or name == "step_time":
            continue
        if match := re.fullmatch(r"eval_(?:(.+)_)?reward", name):
            name = f"eval.{match[1] or 'eval'}.reward_mean"
        elif match := re.fullmatch(r"rewards/(.+)/mean", name):
            name = f"reward_component.{match[1]}"
        metrics[_NAMES.get(name, name)] = value
    if "truncation_rate" in metrics:
        metrics |= {"max_len_hit_frac": metrics["truncation_rate"], "eos_rate": 1 - metrics["truncation_rate"]}
    if watched := [metrics[name] for name in ("loss", "grad_norm") if name in metrics]:
        metrics |= {"nan_count": sum(map(math.isnan, watched)), "inf_count": sum(map(math.isinf, watched))}
    return metrics


def latest_samples(trainer: Any) -> list[Row]:
    """The last batch of a GRPOTrainer or RLOOTrainer. Reads private attributes, and returns [] if they are missing."""
    try:
        logs = trainer._logs
        weights = dict(zip(trainer.reward_func_names, plain(trainer.reward_weights), strict=True))
        rewards = [dict(zip(weights, row, strict=True)) for row in zip(*map(logs["rewards"].get, weights), strict=True)]
        columns = list(zip(logs["prompt"], logs["completion"], logs["advantages"], rewards, strict=True))
        group_size = trainer.num_generations
    except (AttributeError, KeyError, TypeError, ValueError):
        return []
    samples = []
    for i, (prompt, response, advantage, parts) in enumerate(columns):
        given = {name: value for name, value in parts.items() if not math.isnan(value)}
        if isinstance(response, list) and len(response) == 1:
            response = response[0].get("content", response)
        samples.append(
            {
                "prompt": prompt,
                "response": response,
                "reward": sum(weights[name] * value for name, value in given.items()) if given else None,
                "reward_components": given,
                "advantage": advantage,
                "group": i // group_size,
            }
        )
    return samples


def batch_metrics(samples: list[Row]) -> Row:
    """What the detectors need and TRL does not log."""
    groups: dict[int, list[float]] = {}
    for sample in samples:
        if sample["reward"] is not None:
            groups.setdefault(sample["group"], []).append(sample["reward"])
    if not groups:
        return {"reward_fault_frac": 1.0} if samples else {}
    rewards = [reward for group in groups.values() for reward in group]
    advantages = np.array([sample["advantage"] for sample in samples])
    return plain(
        {
            "reward_min": min(rewards),
            "reward_max": max(rewards),
            "reward_fault_frac": 1 - len(rewards) / len(samples),
            "group_reward_std_mean": np.mean([np.std(group) for group in groups.values()]),
            "adv_mean": advantages.mean(),
            "adv_std": advantages.std(),
            "adv_zero_frac": (abs(advantages) < 1e-8).mean(),
            "repetition_rate": np.mean([_repetition(str(sample["response"]).split()) for sample in samples]),
        }
    )


def _repetition(words: list[str]) -> float:
    grams = [tuple(words[i : i + _NGRAM]) for i in range(len(words) - _NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
