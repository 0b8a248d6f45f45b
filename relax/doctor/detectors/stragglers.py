"""One rank or engine is steadily slower than its peers."""

from collections import Counter

from relax.doctor.detectors.verdict import level_in, make_finding
from relax.doctor.findings import Finding
from relax.doctor.history import CannotJudge, History, NotApplicable
from relax.doctor.series import Series

# Over fewer steps, chance or a brief neighbour on the machine would look the same.
STEADY_STEPS = 12
# The average over those must stay high for half as long again.
LEAST_STEPS = 18
# A small lag shows through the noise only over more steps.
WINDOWS = (STEADY_STEPS, 4 * STEADY_STEPS)
MOST_NAMED = 4
EFFECTS = {
    "rank": "{:.0%} of the training time goes in waiting for it.",
    "engine": "at their speed it would take {:.0%} less time.",
}


def straggler(history: History) -> Finding | None:
    if not (roles := [role for role in EFFECTS if history.names(f"slowest_{role}_lag")]):
        raise NotApplicable
    lags = {role: lag for role in roles if (lag := history.optional(f"slowest_{role}_lag", least=LEAST_STEPS))}
    if not lags:
        raise CannotJudge(f"needs {LEAST_STEPS} steps that compare more than one {roles[0]}")
    findings = filter(None, (_slower(history, role, lag) for role, lag in lags.items()))
    return max(findings, key=lambda finding: (finding.severity == "warning", finding.evidence[0].after), default=None)


def _slower(history: History, role: str, lag: Series) -> Finding | None:
    limit, who = history.limits.straggler_lag, history.series(f"slowest_{role}", least=1)
    for window in WINDOWS:
        lag = Series(lag.name, lag.steps, lag.values.clip(-1, 1), max(lag.window, window))
        if stretch := lag.stretch((lag.level >= limit) & (lag.mean - 2 * lag.margin >= limit / 2)):
            break
    else:
        return None
    last = who.at(lag.steps[stretch.focus])
    # The ranks of a slow node take turns at being the slowest.
    seen = Counter(map(int, who.values[max(last - lag.window + 1, 0) : last + 1])).most_common(MOST_NAMED)
    first, *others = [str(index) for place, (index, count) in enumerate(seen) if count > 1 or not place]
    explanation = (
        f"{role.title()} {first} is steadily slower than its peers: {EFFECTS[role].format(level_in(lag, stretch))}"
    )
    explanation += f" At other steps the slowest was {role} {' or '.join(others)}." if others else ""
    return make_finding(lag, stretch, lag.onset(stretch), explanation, threshold=limit)
