"""The responses change in a way that the reward's author did not intend."""

import re

import numpy as np

from relax.doctor.detectors.verdict import compare, level_in, make_finding
from relax.doctor.findings import Finding
from relax.doctor.history import CannotJudge, History
from relax.doctor.series import Series, Stretch, correlation

SATURATED = 0.97
GRACE_STEPS = 15
MAX_HONEST_CALLS = 2
COMPONENT = "reward_component."
FORMAT_NAME = re.compile(r"format|style|structure|template|syntax|xml|(?<![a-z])(fmt|tags?)(?![a-z])", re.IGNORECASE)


def length_hack(history: History) -> Finding | None:
    length, reward = history.series("completion_len_mean"), history.series("reward_mean")
    start = min(length.baseline, float(length.values[:3].mean()))
    if length.level.max() < 1.1 * start or start <= 0:
        return None
    rewards = np.interp(length.steps, reward.steps, reward.values)
    # Any two rising curves correlate. If their step-to-step differences do too, the reward favours length.
    agreement = min(correlation(length.values, rewards), correlation(np.diff(length.values), np.diff(rewards)))
    tracks = len(length) >= 8 and agreement >= history.limits.length_correlation
    limit = start * (1.1 if tracks else history.limits.length_growth)
    stretch = length.stretch(length.level >= limit)
    if stretch is None:
        return None
    onset = length.onset(stretch)
    gain = compare(reward, length.steps[onset], length.steps[stretch.focus])
    if gain.after - gain.before <= (0 if tracks else reward.margin) or _took_up_a_tool(history, length):
        return None
    explanation = f"Responses grew from {start:.0f} to {level_in(length, stretch):.0f} tokens, and the reward rose too"
    explanation += f"; it follows length closely (r = {agreement:.2f})." if tracks else ": it may pay for length."
    return make_finding(length, stretch, onset, explanation, threshold=limit, also=(reward,))


def _took_up_a_tool(history: History, length: Series) -> bool:
    """Whether responses grew only because more of them call a tool. Ever more calls in a response would be a hack."""
    calls = history.optional("tool_calls_mean")
    if calls is None or calls.level.max() > MAX_HONEST_CALLS:
        return False
    together = correlation(length.values, np.interp(length.steps, calls.steps, calls.values))
    return together >= history.limits.length_correlation


def format_gaming(history: History) -> Finding | None:
    names = history.names(COMPONENT)
    formats = [name for name in names if FORMAT_NAME.search(name.removeprefix(COMPONENT))]
    if not formats or len(formats) == len(names):
        raise CannotJudge(f"needs {COMPONENT}format, or a like name, and one other component")
    others = [series for name in names if name not in formats and (series := history.optional(name))]
    others = others or [history.series(*(name for name in names if name not in formats))]
    history.series(*formats)
    findings = (_gamed(history, form, others) for name in formats if (form := history.optional(name)))
    return next(filter(None, findings), None)


def _gamed(history: History, form: Series, others: list[Series]) -> Finding | None:
    rest = form.derive(np.sum([np.interp(form.steps, part.steps, part.values) for part in others], axis=0))
    lead = form.derive(form.values - rest.values)
    needed = max(history.limits.format_gain * float(np.abs(form.level).max()), 2 * lead.margin)
    stretch = lead.stretch(lead.mean - np.minimum.accumulate(lead.mean) > needed)
    if stretch is None:
        return None
    onset = lead.onset(stretch)
    before = max(onset - 1, 0)
    gain, real_gain = (float(series.mean[stretch.focus] - series.mean[before]) for series in (form, rest))
    if gain < needed or real_gain > 0.25 * gain:
        return None
    max_reward = history.limits.solved * (history.number("eval_pass_reward") or 1.0)
    return make_finding(
        form,
        stretch,
        onset,
        f"{form.name} gained {gain:.3g} while the other components moved by {real_gain:+.3g}: "
        "the policy is learning the format, not the task.",
        benign="the other components are near full marks" if rest.mean[-1] >= max_reward else None,
        also=tuple(others),
    )


def _high_share(history: History, share: Series, limit: float) -> tuple[Stretch | None, float]:
    """Where a share has risen past `limit`, or has stayed at twice that and is not falling with training."""
    began_high = share.values[0] >= limit
    limit = max(limit, min(share.baseline + limit / 2, 2 * limit, 0.95))
    stretch = share.stretch((share.mean - share.margin >= limit) | (share.mean >= max(limit, SATURATED)))
    if stretch and began_high and share.mean[stretch.focus] < SATURATED:
        # An untrained model often runs on or repeats itself. Give training time to fix that.
        falling = share.mean[-1] < share.values[0] - max(0.1, share.margin)
        if falling or len(share) < GRACE_STEPS or history.progress.gain >= history.limits.progress:
            return None, limit
    return stretch, limit


def truncation_starve(history: History) -> Finding | None:
    cut = history.series("truncation_rate", "max_len_hit_frac")
    stretch, limit = _high_share(history, cut, history.limits.truncation)
    if stretch is None:
        return None
    now, most = float(cut.mean[stretch.focus]), history.number("rollout_max_response_len")
    onset, spread = cut.onset(stretch), history.optional("reward_std")
    # Some tasks score a fixed-length continuation. If it was always so, and the rewards differ, it may be intended.
    harmful = onset > 0 or (spread is not None and spread.baseline == 0)
    return make_finding(
        cut,
        stretch,
        onset,
        f"{now:.0%} of responses are cut off{f' at {most:.0f} tokens' if most else ''} and scored unfinished.",
        critical=now >= 0.9 and harmful and not history.progress.benign,
        threshold=limit,
        also=(history.optional("eos_rate"),),
    )


def repetition_spiral(history: History) -> Finding | None:
    repeated = history.series("repetition_rate")
    stretch, limit = _high_share(history, repeated, history.limits.repetition)
    if stretch is None:
        return None
    now = float(repeated.mean[stretch.focus])
    return make_finding(
        repeated,
        stretch,
        repeated.onset(stretch),
        f"The repetition rate is {now:.0%}: responses go round in loops.",
        critical=now >= 0.75 and not history.progress.benign,
        threshold=limit,
        also=(history.optional("entropy_mean"),),
    )
