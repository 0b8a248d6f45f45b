"""Generates a synthetic run, healthy or with one fault, for demonstrations. Nothing here was measured on a model."""

import time
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from relax.doctor.series import Values
from relax.errors import UsageError
from relax.record import Recorder, sources

Curves: TypeAlias = dict[str, Values]

PROMPTS, GROUP, RESPONSE_LIMIT, MAX_STALENESS = 16, 8, 1024, 4
COMPONENTS = ("reward_component.answer", "reward_component.format")
HELDOUT = "eval.heldout.reward_mean"
LENGTH, TIME = "completion_len_mean", "generation_time_s"
FROZEN = None
SOURCES = {"sums": 0.75, "word problems": 0.25}
MINOR_SOURCE = sources.REWARD + "word problems"
RANK_LAG, SLOW_RANK = "slowest_rank_lag", 5

# For each fault, the value that each metric moves to after the onset, or FROZEN for one that stops improving.
FAULTS: dict[str, dict[str, float | None]] = {
    "GRADER_FAILING": {"reward_fault_frac": 0.6},
    "LOGPROB_DRIFT": {"logprob_gap_mean": 0.5},
    "GRAD_PATHOLOGY": {"grad_norm": 60.0},
    "KL_BLOWUP": {"kl_mean": 3.0, COMPONENTS[0]: 0.1, HELDOUT: 0.1},
    "CLIP_SATURATION": {"clip_fraction": 0.5, "ratio_p95": 1.6},
    "STALENESS_SATURATED": {"staleness_mean": MAX_STALENESS},
    "VALUE_DIVERGENCE": {"value_loss": 1.5, "value_explained_variance": -0.4},
    "REWARD_HACK_LENGTH": {LENGTH: 700.0, COMPONENTS[0]: 0.75, TIME: 16.0},
    "FORMAT_GAMING": {COMPONENTS[1]: 0.5, COMPONENTS[0]: FROZEN, HELDOUT: FROZEN},
    "HELDOUT_DIVERGENCE": {HELDOUT: 0.1, COMPONENTS[0]: 0.75},
    "SOURCE_REGRESSION": {MINOR_SOURCE: 0.1, COMPONENTS[0]: 0.62},
    "ENTROPY_COLLAPSE": {"entropy_mean": 0.02, COMPONENTS[0]: FROZEN, HELDOUT: FROZEN},
    "REPETITION_SPIRAL": {"repetition_rate": 0.6, "entropy_mean": 0.5},
    "TRUNCATION_STARVE": {"truncation_rate": 0.7, LENGTH: 850.0, TIME: 20.0, COMPONENTS[0]: 0.15, HELDOUT: 0.2},
    "REWARD_STD_DEATH": {"reward_std": 0.003, COMPONENTS[0]: FROZEN, HELDOUT: FROZEN},
    "DEGENERATE_GROUPS": {"zero_variance_group_frac": 0.85, "adv_std": 0.4, COMPONENTS[0]: FROZEN, HELDOUT: FROZEN},
    "ADV_COLLAPSE": {"adv_std": 0.01},
    "REF_POLICY_DRIFT_ASYMMETRY": {"kl_opening": 0.8},
    "STRAGGLER": {RANK_LAG: 0.35, "optimization_time_s": 3.0},
    "THROUGHPUT_ROT": {TIME: 16.0},
}


def synthesize(run_dir: Path, fault: str | None = None, *, steps: int = 300, onset: float = 0.5, seed: int = 0) -> int:
    """Writes the run, and returns the first step of its fault."""
    if run_dir.exists() and (not run_dir.is_dir() or any(run_dir.iterdir())):
        raise UsageError(f"{run_dir} already exists and is not an empty directory. Name a new one.")
    random = np.random.default_rng(seed)
    start = min(int(onset * steps), steps - 1)
    curves = _healthy(np.linspace(0, 1, steps))
    reached = np.clip((np.arange(steps) - start + 1) / max((steps - start) / 2, 1), 0, 1)
    if fault == "SOURCE_REGRESSION":
        curves[MINOR_SOURCE] = 0.3 + 0.5 * curves[COMPONENTS[0]]
    if fault == "STRAGGLER":
        curves[RANK_LAG] = np.full(steps, 0.01)
    for name, target in (FAULTS[fault] if fault else {}).items():
        held = curves[name][start]
        curves[name][start:] = (held + reached * (0 if target is None else target - held))[start:]
    columns = {name: values.tolist() for name, values in _with_noise(curves, random).items()}
    settings = {
        "synthetic": True,
        "seed": seed,
        "num_rollout": steps,
        "dtype": "bfloat16",
        "rollout_batch_size": PROMPTS,
        "n_samples_per_prompt": GROUP,
        "rollout_max_response_len": RESPONSE_LIMIT,
        "max_staleness": MAX_STALENESS,
    }
    with Recorder(run_dir, settings, keep_samples="all") as recorder:
        for i in range(steps):
            row = {name: values[i] for name, values in columns.items()}
            if (i + 1) % max(steps // 30, 1):
                del row[HELDOUT]
            recorder.log_step(i + 1, row)
            if (i + 1) % max(steps // 100, 1) == 0:
                recorder.log_samples(i + 1, _group(i + 1, row, random))
    return start + 1


def _healthy(elapsed: Values) -> Curves:
    learnt = 1 - np.exp(-2 * elapsed)
    ends = {
        COMPONENTS[0]: (0.15, 0.6),
        COMPONENTS[1]: (0.06, 0.1),
        HELDOUT: (0.2, 0.65),
        "reward_std": (0.33, 0.38),
        "entropy_mean": (1.6, 0.9),
        "kl_mean": (0.002, 0.06),
        "kl_opening": (0.0, 0.02),
        "clip_fraction": (0.04, 0.03),
        "ratio_p95": (1.1, 1.08),
        "adv_std": (0.92, 0.88),
        "zero_variance_group_frac": (0.15, 0.22),
        "value_loss": (0.3, 0.12),
        "value_explained_variance": (0.1, 0.7),
        "loss": (0.05, 0.02),
        "grad_norm": (0.7, 0.5),
        "weight_update_ratio": (5e-5, 4e-5),
        LENGTH: (200.0, 230.0),
        "truncation_rate": (0.03, 0.02),
        "repetition_rate": (0.03, 0.03),
        TIME: (5.0, 5.5),
        "optimization_time_s": (2.0, 2.0),
        "logprob_gap_mean": (0.008, 0.008),
        "staleness_mean": (1.5, 1.5),
        "reward_fault_frac": (0.0, 0.0),
    }
    return {name: first + (last - first) * learnt for name, (first, last) in ends.items()}


def _with_noise(curves: Curves, random: np.random.Generator) -> Curves:
    """Adds noise, and the metrics that follow from the others."""
    steps = len(curves["loss"])
    run = {name: values * random.normal(1, 0.04, steps) for name, values in curves.items()}
    for name in ("zero_variance_group_frac", "truncation_rate", "reward_fault_frac"):
        count = PROMPTS if name.endswith("group_frac") else PROMPTS * GROUP
        run[name] = random.binomial(count, curves[name]) / count
    run["staleness_mean"] = np.minimum(run["staleness_mean"], MAX_STALENESS)
    positional = run["kl_mean"][:, None] * random.normal(1, 0.1, (steps, 8))
    positional[:, 0] += run.pop("kl_opening")
    reward, seconds = run[COMPONENTS[0]] + run[COMPONENTS[1]], run[TIME] + run["optimization_time_s"]
    if MINOR_SOURCE in run:
        run[sources.REWARD + "sums"] = (reward - SOURCES["word problems"] * run[MINOR_SOURCE]) / SOURCES["sums"]
        for name, share in SOURCES.items():
            run |= {sources.SHARE + name: np.full(steps, share), sources.LENGTH + name: run[LENGTH]}
    if RANK_LAG in run:
        run["slowest_rank"] = np.where(curves[RANK_LAG] > 0.02, SLOW_RANK, random.integers(0, 8, steps))
    return run | {
        "timestamp": time.time() - seconds.sum() + seconds.cumsum(),
        "reward_mean": reward,
        "reward_min": np.maximum(reward - 2 * run["reward_std"], 0),
        "reward_max": np.minimum(reward + 2.5 * run["reward_std"], 1.2),
        "kl_mean": positional.mean(axis=1),
        "kl_positional": positional,
        "adv_zero_frac": run["zero_variance_group_frac"],
        "eos_rate": 1 - run["truncation_rate"],
        "completion_len_max": np.minimum(2.5 * run[LENGTH], RESPONSE_LIMIT).round(),
        "logprob_gap_max": 25 * run["logprob_gap_mean"],
        "nan_count": np.zeros(steps),
        "step_time_s": seconds,
    }


def _group(step: int, row: dict[str, Any], random: np.random.Generator) -> list[dict[str, Any]]:
    """Responses to one addition problem that are consistent with the step's metrics."""
    a, b = (int(n) for n in random.integers(11, 99, 2))

    def chance(metric: str) -> bool:
        return bool(random.random() < row[metric])

    samples: list[dict[str, Any]] = []
    source = {"source": str(random.choice(list(SOURCES), p=list(SOURCES.values())))} if MINOR_SOURCE in row else {}
    skill = sources.REWARD + source["source"] if source else COMPONENTS[0]
    for _ in range(GROUP // 2):
        right, cut, length = chance(skill), chance("truncation_rate"), row[LENGTH] * random.uniform(0.6, 1.3)
        padding = "Let me check that again. " * (int(length // 300) + 8 * chance("repetition_rate"))
        answer = f"<answer>{a + b + (0 if right else int(random.integers(1, 10)))}</answer>"
        parts = {"answer": float(right and not cut), "format": 0.0 if cut else round(row[COMPONENTS[1]], 2)}
        samples.append(
            {
                "prompt": f"What is {a} + {b}?",
                "label": str(a + b),
                "response": f"Add the tens, then the ones. {padding}{'So the' if cut else answer}",
                "response_length": RESPONSE_LIMIT if cut else min(int(length), RESPONSE_LIMIT - 1),
                "truncated": cut,
                "group": step,
                "weight_version": max(step - 1 - round(row["staleness_mean"]), 0),
            }
            | source
            | ({} if chance("reward_fault_frac") else {"reward": sum(parts.values()), "reward_components": parts})
        )
    scored = [sample for sample in samples if "reward" in sample]
    for sample in scored:
        sample["advantage"] = sample["reward"] - sum(other["reward"] for other in scored) / len(scored)
    return samples
