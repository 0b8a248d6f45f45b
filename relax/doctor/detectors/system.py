"""The parts around the trainer go wrong: engines, the buffer, graders, evaluation and the machines."""

from statistics import median_low

import numpy as np

from relax.doctor.detectors.verdict import level_in, make_finding
from relax.doctor.findings import Evidence, Finding
from relax.doctor.history import CannotJudge, History
from relax.doctor.series import Series, Stretch

LARGEST_GAP_OVER_MEAN = 20
STEPS_TO_TIME = 50


def throughput_rot(history: History) -> Finding | None:
    # Over fewer steps, another busy process on the machine would look the same.
    time = history.series("step_time_s", least=max(STEPS_TO_TIME, history.limits.min_steps))
    limit = history.limits.slowdown * time.baseline + 2 * time.margin
    stretch = time.stretch(time.level > limit)
    if stretch is None or time.baseline <= 0:
        return None
    growth = level_in(time, stretch) / time.baseline
    length = history.optional("completion_len_mean")
    benign = None
    if length and length.level[length.at(time.steps[stretch.focus])] * 1.15 >= growth * length.baseline:
        benign = "the responses grew as much"
    explanation = f"A step takes {level_in(time, stretch):.3g} s, {growth:.1f} times as long as at first."
    parts = (history.optional("generation_time_s"), history.optional("optimization_time_s"), length)
    return make_finding(time, stretch, time.onset(stretch), explanation, threshold=limit, benign=benign, also=parts)


def logprob_drift(history: History) -> Finding | None:
    exact = history.settings.get("dtype") == "float32"
    allowed = history.limits.logprob_gap_float32 if exact else history.limits.logprob_gap_half
    gaps = [history.series("logprob_gap_mean", "logprob_gap_max", least=4)]
    # In half precision a rare token can differ by several nats, so the maximum is used only if the mean is missing.
    if exact and (largest := history.optional("logprob_gap_max", least=4)):
        gaps.append(largest)
    for gap in gaps:
        limit = allowed * (LARGEST_GAP_OVER_MEAN if gap.name == "logprob_gap_max" else 1)
        if stretch := gap.stretch(gap.level >= limit):
            now = level_in(gap, stretch)
            explanation = (
                f"Engine and trainer give the same tokens log-probs that differ by {now:.3g}, more than "
                f"{'float32' if exact else 'half precision'} explains: they do not compute the same model."
            )
            onset = gap.derive(np.log1p(np.abs(gap.values) / (limit / 20))).onset(stretch)
            return make_finding(gap, stretch, onset, explanation, critical=now >= 5 * limit, threshold=limit)
    return None


def staleness_saturated(history: History) -> Finding | None:
    staleness, bound = history.series("staleness_mean"), history.number("max_staleness")
    if not bound:
        if staleness.values.max() > 0 and bound is None:
            raise CannotJudge("the run's settings have no max_staleness")
        bound = 0.0
    limit = history.limits.staleness_used * bound
    stretch = staleness.stretch(staleness.mean >= max(limit, 1e-9))
    if stretch is None:
        return None
    now = float(staleness.mean[stretch.focus])
    explanation = f"Samples are {now:.1f} weight versions old on average, and the bound is {bound:.0f}: "
    explanation += "new weights are not reaching the engines." if now > bound else "the engines wait for the trainer."
    benign = "a lag of one version is how generation and training overlap" if now <= bound == 1 else None
    return make_finding(staleness, stretch, staleness.onset(stretch), explanation, threshold=limit, benign=benign)


def grader_failing(history: History) -> Finding | None:
    faults, limit = history.series("reward_fault_frac", least=2), history.limits.grader_faults
    failed = (faults.values > 0).nonzero()[0]
    if not len(failed):
        return None
    # A fault is counted, not inferred, so even the shortest run can be judged.
    short = len(faults) < 2 * faults.window
    if short and faults.values[-faults.window :].mean() >= limit and len(failed) >= 2:
        stretch: Stretch | None = Stretch(int(failed[0]), int(failed[-1]), ongoing=True, from_start=False)
    else:
        stretch = faults.stretch((faults.mean >= limit) & (faults.level > 0))
    if stretch is None:
        explanation = f"{faults.values.mean():.2%} of samples could not be scored."
        evidence = [Evidence(faults.name, 0.0, float(faults.values.max()), limit)]
        return Finding("info", int(faults.steps[failed[0]]), int(faults.steps[failed[-1]]), 0.99, explanation, evidence)
    now = float(faults.values[max(stretch.focus - faults.window + 1, 0) : stretch.focus + 1].mean())
    explanation = f"The grader or judge fails on {now:.0%} of samples. They get no real score, which biases training."
    onset = int(failed[0]) if short else faults.onset(stretch)
    return make_finding(faults, stretch, onset, explanation, critical=now >= 0.5, threshold=limit)


def heldout_divergence(history: History) -> Finding | None:
    reward, names = history.series("reward_mean"), history.names("eval.", ".reward_mean")
    sets = [series for name in names if (series := history.optional(name, least=2))]
    if not sets:
        raise CannotJudge("needs two evaluations of a held-out set")
    return next(filter(None, (_overfitted(history, reward, heldout) for heldout in sets)), None)


def _overfitted(history: History, reward: Series, heldout: Series) -> Finding | None:
    count = len(heldout)
    heldout = Series(heldout.name, heldout.steps, heldout.values, min(max(count // 8, 1), 20))
    peak = int(heldout.mean.argmax())
    best, now = float(heldout.mean[peak]), float(heldout.mean[-1])
    # Second differences ignore a steady trend. The maximum of noisy scores is biased upward, hence the wide margin.
    noise = 0.6 * median_low(np.abs(np.diff(heldout.values, 2))) if count >= 6 else 0.0
    needed = max(history.limits.heldout_drop * history.progress.span, 5 * noise / heldout.window**0.5)
    lower = int((heldout.values[peak + 1 :] < best - needed / 2).sum())
    if best - now < needed * (1 if lower >= 2 else 2):
        return None
    last_good = int((heldout.mean >= best - min(needed / 2, noise)).nonzero()[0][-1])
    first = int(heldout.steps[max(last_good - heldout.window // 2, 0)]) + 1
    trained = Evidence(reward.name, *(float(reward.mean[reward.at(step)]) for step in (first, heldout.steps[-1])))
    if trained.after - trained.before <= 2 * reward.margin:
        return None
    explanation = (
        f"The training reward rose from {trained.before:.3g} to {trained.after:.3g} while {heldout.name} fell from "
        f"{best:.3g} to {now:.3g}: the policy is fitting the training prompts or their grader."
    )
    evidence = [Evidence(heldout.name, best, now, best - needed), trained]
    severe = lower >= 3 and best - now >= 3 * needed
    confidence = round(min(0.45 + 0.15 * lower, 0.99), 2)
    return Finding(
        "critical" if severe else "warning", first, int(heldout.steps[-1]), confidence, explanation, evidence
    )
