"""Turns a stretch of bad values into a finding, by the rules that all signatures share."""

from relax.doctor.findings import Evidence, Finding, Severity
from relax.doctor.series import Series, Stretch


def compare(series: Series, first_step: float, last_step: float, threshold: float | None = None) -> Evidence:
    """The metric's level just before `first_step`, or its first value, and its level at `last_step`."""
    before, after = series.level[[series.at(first_step - 1), series.at(last_step)]].tolist()
    return Evidence(series.name, before, after, threshold)


def level_in(series: Series, stretch: Stretch) -> float:
    return float(series.level[stretch.focus])


def make_finding(
    series: Series,
    stretch: Stretch,
    onset: int,
    explanation: str,
    *,
    critical: bool = False,
    threshold: float | None = None,
    benign: str | None = None,
    also: tuple[Series | None, ...] = (),
) -> Finding:
    """`benign` is a harmless cause, which makes the finding `info`. A condition that has ended is one level lower."""
    severity: Severity = "critical" if critical else "warning"
    if not stretch.ongoing:
        severity = "warning" if critical else "info"
        explanation += " It has since recovered."
    if benign:
        severity = "info"
        explanation += f" That is no emergency, since {benign}."
    # Confidence reaches 0.9, which can halt a run, one window after the first full window.
    confidence = min(1 - 0.4 * 0.25 ** ((stretch.end - stretch.start) / series.window), 0.99)
    first, last = int(series.steps[onset]), int(series.steps[stretch.end])
    focus = series.steps[stretch.focus]
    evidence = [compare(series, first, focus, threshold), *(compare(other, first, focus) for other in also if other)]
    return Finding(severity, first, last, round(confidence, 2), explanation, evidence)
