"""The gradients, the updates or the critic go wrong."""

from statistics import median_low

import numpy as np

from relax.doctor.detectors.verdict import level_in, make_finding
from relax.doctor.findings import RANK, Evidence, Finding, Severity
from relax.doctor.history import History

RECENT = 10


def value_divergence(history: History) -> Finding | None:
    critic = history.series("value_loss", "value_explained_variance")
    explained = history.optional("value_explained_variance")
    if critic.name == "value_loss":
        limit = history.limits.value_loss_growth * np.minimum.accumulate(critic.level)
        holds = critic.level > limit + critic.margin
        if explained:  # The loss also grows with the returns, while the critic still explains them.
            holds &= np.interp(critic.steps, explained.steps, explained.level) < 0.2
    else:
        limit = np.minimum(np.maximum.accumulate(critic.level) - 0.3, 0)
        holds = critic.level < limit - critic.margin
    stretch = critic.stretch(holds)
    if stretch is None:
        return None
    useless = explained is not None and explained.level[explained.at(critic.steps[stretch.focus])] < 0
    return make_finding(
        critic,
        stretch,
        critic.onset(stretch, rising=critic.name == "value_loss"),
        "The critic's predictions are getting worse" + (", and are now worse than a constant." if useless else "."),
        critical=useless,
        threshold=float(limit[stretch.focus]),
        also=(explained,) if explained is not critic else (),
    )


def grad_pathology(history: History) -> Finding | None:
    findings = [finding for test in (_not_finite, _spikes, _frozen, _oversized) if (finding := test(history))]
    if not findings:
        history.series("grad_norm")  # Raises CannotJudge, since without it no finding would not mean healthy.
    return min(findings, key=lambda finding: (-RANK[finding.severity], finding.first_step), default=None)


def _not_finite(history: History) -> Finding | None:
    bad, evidence, recent = np.empty(0), [], np.inf
    for name in ("nan_count", "inf_count", "grad_norm", "loss"):
        steps, values = history.raw(name)
        hits = values > 0 if name.endswith("_count") else ~np.isfinite(values)
        if hits.any():
            bad, recent = np.union1d(bad, steps[hits]), min(recent, steps[-RECENT:][0])
            evidence.append(Evidence(name, 0.0, float(hits.sum())))
    if not evidence:
        return None
    # One overflow costs one update. Several close together mean that the weights or the data are broken.
    lately = int((bad >= recent).sum())
    return Finding(
        "critical" if lately >= 3 or len(bad) >= RECENT else "warning",
        int(bad[0]),
        int(bad[-1]),
        0.99 if lately >= 3 else 0.8,
        f"The loss or the gradient was NaN or infinite in {len(bad)} of the steps.",
        evidence,
    )


def _spikes(history: History) -> Finding | None:
    norm = history.optional("grad_norm")
    if norm is None:
        return None
    # A batch of uniform groups has no gradient, and says nothing about the usual size of one.
    moving = norm.values > 0
    steps, values = norm.steps[moving], norm.values[moving]
    if len(values) < history.limits.min_steps:
        return None
    # The usual norm is the larger of the early median and the lower quartile, so a calm phase causes no false spikes.
    early = median_low(values[: min(max(len(values) // 4, 5), 60)])
    usual = max(early, float(np.sort(values)[len(values) // 4]))
    limit = history.limits.grad_spike * usual
    spikes = (values >= limit).nonzero()[0]
    spikes = spikes[spikes >= 3]  # The first updates of a healthy run are often large.
    if not len(spikes):
        return None
    lately = int((spikes >= len(values) - RECENT).sum())
    peak = float(values[spikes].max())
    explanation = f"The gradient norm reached {peak:.3g}, against a usual {usual:.3g}, in {len(spikes)} of the steps."
    severity: Severity = "critical" if lately >= RECENT // 2 else "warning"
    if len(spikes) < len(values) / 200 and lately < 2:
        severity, explanation = "info", f"{explanation} So few do little harm."
    elif history.progress.benign:
        severity, explanation = "info", f"{explanation} That is no emergency, since {history.progress.benign}."
    confidence = round(min(0.5 + 0.08 * len(spikes), 0.99), 2)
    evidence = [Evidence("grad_norm", usual, peak, limit)]
    return Finding(severity, int(steps[spikes[0]]), int(steps[spikes[-1]]), confidence, explanation, evidence)


def _frozen(history: History) -> Finding | None:
    """Detects nonzero advantages with no gradient or no weight change."""
    advantages = history.optional("adv_std")
    for name, what in (("grad_norm", "there is no gradient"), ("weight_update_ratio", "the weights do not change")):
        moved = history.optional(name)
        if moved is None or advantages is None or moved.level.min() > 1e-12:
            continue
        signal = np.interp(moved.steps, advantages.steps, advantages.level) > 1e-3
        if stretch := moved.stretch((moved.mean <= 1e-12) & signal):
            onset = stretch.start - moved.window + 1
            explanation = f"Some responses are better than others, yet {what}."
            return make_finding(moved, stretch, onset, explanation, critical=True, also=(advantages,))
    return None


def _oversized(history: History) -> Finding | None:
    """Detects a far too high learning rate from the update size, since Adam hides it from the gradient norm."""
    update, reward = history.optional("weight_update_ratio"), history.optional("reward_mean")
    limit = history.limits.update_ratio
    if update is None or reward is None or update.values.max() < limit:
        return None
    # After the policy collapses, gradients vanish and updates shrink, so use the running maximum.
    largest = update.derive(np.maximum.accumulate(update.level))
    stretch = largest.stretch(largest.values >= limit)
    if stretch is None:
        return None
    onset = int((update.values >= limit).argmax())
    then = reward.at(update.steps[onset])
    before = float(reward.mean[then])
    fallen = reward.mean < before - max(0.5 * abs(before), 2.5 * reward.noise)
    if not fallen[-1]:
        return None
    at_once = bool(fallen[then + 2 * reward.window :].all())
    explanation = (
        f"One step changed the weights by {level_in(largest, stretch):.1%}, and the reward then fell from "
        f"{before:.3g} to {reward.mean[-1]:.3g}: the learning rate is too high."
    )
    return make_finding(largest, stretch, onset, explanation, critical=at_once, threshold=limit, also=(reward,))
