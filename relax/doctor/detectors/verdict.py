"""Turns a stretch of bad values into a finding, by the rules that all signatures share."""

from relax.doctor.findings import Evidence, Finding, Severity
from relax.doctor.series import Series, Stretch, median


def compare(series: Series, first_step: float, last_step: float, threshold: float | None = None) -> Evidence:
    """The metric's level just before `first_step`, or its first value, and its level at `last_step`."""
    return Evidence(series.name, *(float(series.level[series.at(s)]) for s in (first_step - 1, last_step)), threshold)


def latest(series: Series, stretch: Stretch) -> float:
    return median(series.values[max(stretch.end - series.window + 1, 0) : stretch.end + 1])


def verdict(
    series: Series,
    stretch: Stretch,
    onset: int,
    explanation: str,
    *,
    critical: bool = False,
    threshold: float | None = None,
    excuse: str | None = None,
    also: tuple[Series | None, ...] = (),
) -> Finding:
    """An excuse makes the finding `info`. One that has passed drops a level."""
    severity: Severity = "critical" if critical else "warning"
    if not stretch.ongoing:
        severity = "warning" if critical else "info"
        explanation += " It has since recovered."
    if excuse:
        severity = "info"
        explanation += f" That is no emergency, since {excuse}."
    # 0.9, which can halt a run, takes one further window of steps after the first full one.
    confidence = min(1 - 0.4 * 0.25 ** ((stretch.end - stretch.start) / series.window), 0.99)
    first, last = int(series.steps[onset]), int(series.steps[stretch.end])
    evidence = [compare(series, first, last, threshold), *(compare(other, first, last) for other in also if other)]
    return Finding(severity, first, last, round(confidence, 2), explanation, evidence)
