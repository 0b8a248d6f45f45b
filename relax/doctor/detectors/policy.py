"""The policy moves too far, or stops exploring."""

import numpy as np

from relax.doctor.detectors.verdict import level_in, make_finding
from relax.doctor.findings import Finding
from relax.doctor.history import POSITIONAL, CannotJudge, History

MIN_ASYMMETRIC_KL = 0.1


def kl_blowup(history: History) -> Finding | None:
    kl, limit = history.series("kl_mean"), history.limits.kl
    stretch = kl.stretch(kl.level >= limit)
    if stretch is None:
        return None
    # A blow-up is exponential, so its start shows only on a log scale.
    onset = kl.derive(np.log1p(np.abs(kl.values) / (limit / 20))).onset(stretch)
    now = level_in(kl, stretch)
    explanation = f"The policy has moved {now:.3g} nats a token from the reference."
    benign = history.progress.benign
    return make_finding(kl, stretch, onset, explanation, critical=now >= 2 * limit, threshold=limit, benign=benign)


def entropy_collapse(history: History) -> Finding | None:
    entropy = history.series("entropy_mean")
    highest = np.maximum.accumulate(entropy.level)
    limit = history.limits.entropy_left * highest
    stretch = entropy.stretch(entropy.level < limit)
    if stretch is None:
        return None
    now = level_in(entropy, stretch)
    return make_finding(
        entropy,
        stretch,
        entropy.onset(stretch, rising=False),
        f"Entropy fell from {highest[stretch.focus]:.3g} to {now:.3g}: the policy has all but stopped exploring.",
        critical=now < limit[stretch.focus] / 2,
        threshold=float(limit[stretch.focus]),
        benign=history.progress.benign,
        also=(history.optional("reward_mean"),),
    )


def clip_saturation(history: History) -> Finding | None:
    clipped, limit = history.series("clip_fraction"), history.limits.clip_fraction
    stretch = clipped.stretch(clipped.mean - clipped.margin >= limit)
    if stretch is None:
        return None
    now = level_in(clipped, stretch)
    explanation = f"{now:.0%} of tokens are clipped and give no gradient: the updates outrun the sampled policy."
    ratio = history.optional("ratio_p95")
    onset = clipped.onset(stretch)
    return make_finding(clipped, stretch, onset, explanation, critical=now >= 2 * limit, threshold=limit, also=(ratio,))


def drift_asymmetry(history: History) -> Finding | None:
    names = history.names(f"{POSITIONAL}.")
    parts = [series for name in names if (series := history.optional(name))]
    if len(parts) < 3:
        raise CannotJudge(f"needs {history.limits.min_steps} values of {POSITIONAL}, at three positions or more")
    worst = max(parts, key=lambda part: part.values.sum())
    others = [np.interp(worst.steps, part.steps, part.values) for part in parts if part is not worst]
    rest = worst.derive(np.abs(np.sum(others, axis=0)) / len(others))
    limit = np.maximum(history.limits.kl_asymmetry * rest.level, MIN_ASYMMETRIC_KL)
    stretch = worst.stretch(worst.level >= limit)
    if stretch is None:
        return None
    position = int(worst.name.rpartition(".")[2]) + 1
    explanation = (
        f"The KL is {level_in(worst, stretch):.3g} in part {position} of {len(names)} of a response, and "
        f"{level_in(rest, stretch):.3g} elsewhere: the mean hides a drift in one place."
    )
    return make_finding(
        worst,
        stretch,
        worst.derive(worst.values - rest.values).onset(stretch),
        explanation,
        threshold=float(limit[stretch.focus]),
        benign=history.progress.benign,
        also=(history.optional("kl_mean"),),
    )
