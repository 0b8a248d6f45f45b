"""The doctor inside a training loop: the same detectors, at a cost that does not grow with the run."""

import bisect
import logging
import math
import numbers
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from relax.config.doctor import Thresholds
from relax.doctor.diagnosis import examine, ranked, resolve_thresholds
from relax.doctor.findings import Finding, FindingFilter, Solved
from relax.doctor.history import POSITIONAL, History

logger = logging.getLogger(__name__)

# Each metric's first values (its baseline) and latest values are all kept. Those in between are downsampled.
KEPT_FIRST, KEPT_LATEST, KEPT_AT_MOST = 60, 200, 500
SECONDS_BETWEEN_EXAMINATIONS = 1.0


class LiveDoctor:
    """Judges a run as it goes. `settings` are the run's; `halt` and `thresholds` override what they say."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        thresholds: Thresholds | Mapping[str, float] | None = None,
        *,
        halt: bool | None = None,
    ) -> None:
        self._settings = dict(settings)
        self._limits = resolve_thresholds(settings, thresholds)
        self._may_halt = bool(settings.get("doctor_halt")) if halt is None else halt
        self._columns: dict[str, tuple[array[float], array[float]]] = {}
        self._finding_filter = FindingFilter()
        self._step = self._resumed_after = 0
        self._rows = self._rows_waiting = 0
        self._seconds_waiting = 0.0
        self._warned = self._told_solved = False
        self._unmoved_reward: str | None = None
        self.findings: list[Finding] = []
        """What holds as of the last examination, worst first."""
        self.solved: Solved | None = None
        self.halt: Finding | None = None
        """The confident critical finding at which the run should stop, if halting is on."""

    @property
    def earliest_onset(self) -> int | None:
        """The earliest onset of a critical finding; failing that, of a warning that a checkpoint could precede."""
        critical = [f.first_step for f in self.findings if f.severity == "critical"]
        warnings = [f.first_step for f in self.findings if f.severity == "warning" and f.first_step > 1]
        return min(critical or warnings, default=None)

    def preload(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Takes the rows from before a resume. They alone never halt the run."""
        for row in rows:
            self._guarded(self._add_row, row)
        self._guarded(self._examine)
        self._resumed_after = self._step

    def observe(self, row: Mapping[str, Any]) -> list[Finding]:
        """Takes metrics, with their `step`, and returns the findings that are new or have become worse.

        A step may come again with further metrics. Steps faster than a second are examined several at a time.
        """
        self._guarded(self._add_row, row)
        due = self._seconds_waiting >= SECONDS_BETWEEN_EXAMINATIONS or self._rows_waiting > min(self._rows // 32, 32)
        return self.catch_up() if due else []

    def catch_up(self) -> list[Finding]:
        """Like `observe`, for the steps that have not been examined yet."""
        if self._rows_waiting:
            self._guarded(self._examine)
        if self._may_halt and self.halt is None:
            self.halt = next(filter(self._warrants_halt, self.findings), None)
        if self.solved and self.solved.long_ago and not self._told_solved:
            self._told_solved = True
            logger.info("%s", self.solved.line())
        return self._finding_filter.unreported(self.findings)

    def summary(self) -> str:
        """The text to log at the end of a run."""
        if self._rows_waiting:
            self._guarded(self._examine)
        serious = [finding for finding in self.findings if finding.severity != "info"]
        solved = [self.solved.line()] if self.solved else []
        if serious:
            lines = [f"  {finding.line()}\n    Try: {finding.suggested_actions[0]}" for finding in serious]
            return "\n".join([*solved, "Doctor's findings, worst first:", *lines])
        if solved:
            return f"{solved[0]} Nothing looks wrong."
        if max((len(steps) for steps, _ in self._columns.values()), default=0) < self._limits.min_steps:
            return f"Doctor: no trend can be judged in fewer than {self._limits.min_steps} steps."
        return f"Doctor: no warning. {self._unmoved_reward}" if self._unmoved_reward else "Doctor: nothing looks wrong."

    def _warrants_halt(self, finding: Finding) -> bool:
        sure = finding.severity == "critical" and finding.confidence >= self._limits.halt_confidence
        return sure and finding.last_step > self._resumed_after

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
        except Exception as problem:  # A failure of the doctor must not stop training.
            if not self._warned:
                logger.warning("The doctor skipped some metrics, and training goes on: %r", problem)
            self._warned = True

    def _add_row(self, row: Mapping[str, Any]) -> None:
        self._step = int(row.get("step", self._step + 1))
        self._rows += 1
        self._rows_waiting += 1
        for name, value in row.items():
            if name == POSITIONAL and isinstance(value, Iterable):
                for position, part in enumerate(value):
                    self._append(f"{POSITIONAL}.{position}", part)
            elif name != "step":
                self._append(str(name), value)
        seconds = row.get("step_time_s")
        self._seconds_waiting += seconds if isinstance(seconds, int | float) and seconds >= 0 else math.inf

    def _append(self, name: str, value: Any) -> None:
        if not isinstance(value, float | int | numbers.Real):
            return
        number = float(value)
        steps, values = self._columns.get(name) or self._columns.setdefault(name, (array("d"), array("d")))
        if steps and steps[-1] >= self._step:
            keep = bisect.bisect_left(steps, self._step)
            del steps[keep:], values[keep:]
        values.append(number)
        steps.append(self._step)
        if len(steps) > KEPT_AT_MOST:
            del steps[KEPT_FIRST:-KEPT_LATEST:2], values[KEPT_FIRST:-KEPT_LATEST:2]

    def _examine(self) -> None:
        self._rows_waiting, self._seconds_waiting = 0, 0.0
        diagnosis = examine(History(self._columns, self._settings, self._limits))
        findings, self._unmoved_reward, self.solved = diagnosis.findings, diagnosis.unmoved_reward, diagnosis.solved
        # If an onset now lies in the downsampled values, keep the earlier estimate, which was more precise.
        earlier = {finding.signature_id: finding for finding in self.findings}
        for i, finding in enumerate(findings):
            old = earlier.get(finding.signature_id)
            if old and old.first_step < self._step - KEPT_LATEST and finding.first_step <= old.last_step:
                findings[i] = replace(finding, first_step=old.first_step)
        self.findings = ranked(findings)
