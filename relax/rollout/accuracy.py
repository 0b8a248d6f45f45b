"""Which responses count as right, and pass@k."""

import math

from relax.config.settings import Settings
from relax.sample import Group, Sample

CORRECTNESS_KEYS = ("correct", "acc")
RIGHT_OR_WRONG = ("exact", "math", "dapo", "deepscaler", "openr1mm", "choice", "code", "dapo-genrm")
TOLERANCE = 1e-6
"""Weights of 0.7, 0.2 and 0.1 add up to a little less than 1."""


def _correctness(sample: Sample, settings: Settings) -> float | None:
    """The `correct` or `acc` component, or else the right-or-wrong rule with the largest weight in a sum."""
    if settings.eval_pass_reward is not None:
        return None
    components, weights = sample.reward_components, settings.rm_weights
    names = [name for key in CORRECTNESS_KEYS for name in components if name.rpartition(".")[2] == key]
    names += sorted((name for name in RIGHT_OR_WRONG if weights.get(name, 0) > 0), key=lambda name: -weights[name])
    return next((components[name] for name in names if name in components), None)


def _is_scored(sample: Sample) -> bool:
    return sample.reward is not None and not sample.penalized


def passes(sample: Sample, settings: Settings) -> bool:
    if sample.reward is None or sample.penalized:
        return False
    if (correctness := _correctness(sample, settings)) is not None:
        return correctness >= 1 - TOLERANCE
    return sample.reward >= (1 if settings.eval_pass_reward is None else settings.eval_pass_reward) - TOLERANCE


def is_right_or_wrong(samples: list[Sample], settings: Settings) -> bool:
    """False for a continuous score, whose share of passes is no accuracy."""
    if "reward_model" in settings.reward_terms() and not settings.rm_weights:
        return False
    values = (c if (c := _correctness(s, settings)) is not None else s.reward for s in filter(_is_scored, samples))
    return all(min(abs((value or 0) - mark) for mark in (-1, 0, 1)) <= TOLERANCE for value in values)


def passes_and_failures(group: Group, settings: Settings) -> tuple[float, float]:
    """Without external faults. A continuous score that varies counts as half of each, since the group has a signal."""
    scored = [sample for sample in group if sample.reward is not None]
    passed = sum(passes(sample, settings) for sample in scored)
    has_correctness = any(_correctness(sample, settings) is not None for sample in scored)
    if len({sample.reward for sample in scored}) > 1 and passed in (0, len(scored)) and not has_correctness:
        return len(scored) / 2, len(scored) / 2
    return passed, len(scored) - passed


def pass_at_k(groups: list[Group], settings: Settings) -> dict[str, float]:
    """The unbiased estimate 1 - C(n - c, k) / C(n, k), where c of n responses pass. A fault does not pass."""
    by_source = settings.by_source()
    counts = [(len(group), sum(passes(s, by_source.get(s.source, settings)) for s in group)) for group in groups]
    size = max(map(len, groups))
    metrics = {}
    for k in sorted({size, *(1 << power for power in range(size.bit_length()))}):
        chances = [1 - math.comb(n - passed, k) / math.comb(n, k) for n, passed in counts if n >= k]
        metrics[f"pass@{k}"] = sum(chances) / len(chances)
    return metrics
