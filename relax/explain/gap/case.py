"""One step under examination: its tokens as the reference scores them, and what the experiments have found so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relax.config.settings import Settings
from relax.explain.gap.reference import Reference
from relax.explain.gap.rounding import Gap, Rounding, engine_minus
from relax.explain.gap.versions import Version
from relax.sample import Batch, Floats, Trajectory

PROBE_SEQUENCES, PROBE_TOKENS = 4, 768
TARGETS_BEFORE, TARGETS_AFTER = 16, 64
LEAST_GAIN = 3.0
"""A change must shrink the gap this many times, so that one just outside rounding is not explained by chance."""


@dataclass(frozen=True)
class Cause:
    name: str
    summary: str
    advice: str
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Scored:
    recorded: Trajectory
    on_policy: Trajectory
    """With only the targets that were sampled from the step's own weights."""
    differences: Floats
    """The engine's log-prob of each of those, minus the reference's."""

    @property
    def gap(self) -> Gap:
        return Gap.of([self.differences])

    def onset(self, limit: Gap) -> int:
        """The index of the first target that is off."""
        sizes = np.abs(self.differences)
        return int(np.argmax(sizes > (limit.max if sizes.max() > limit.max else limit.mean)))


def some_targets(t: Trajectory, kept: Any) -> Trajectory:
    """`kept` indexes the targets."""
    return replace(t, targets=t.targets[kept], fields={name: values[kept] for name, values in t.fields.items()})


class Case:
    def __init__(
        self, step: int, settings: Settings, dtype: str, versions: dict[int, Version], device: str, is_live: bool
    ) -> None:
        """If the step's own weights are gone, the reference has the nearest version."""
        self.step, self.settings, self.dtype, self.versions, self.is_live = step, settings, dtype, versions, is_live
        self.version = versions[min(versions, key=lambda number: (abs(number - step + 1), number))]
        self.reference = Reference(self.version.load(settings, dtype), settings, device)
        self.rounding = Rounding(dtype)
        self.scored: list[Scored] = []
        self.probe: Batch = []
        """The tokens that experiments run on: a stretch of each of the worst sequences."""
        self.probe_log_probs: list[Floats] = []
        self.trials: dict[str, tuple[str, Gap]] = {}
        """For each kind of experiment, the change that came closest, and the gap that it left."""
        self.notes: list[tuple[str, str]] = []

    @property
    def has_own_weights(self) -> bool:
        return self.version.number == self.step - 1

    def reference_of(self, version: Version) -> Reference:
        return Reference(version.load(self.settings, self.dtype), self.settings, self.reference.device)

    def older_versions(self) -> list[Version]:
        """The nearest one, and the first, which an engine holds until an update reaches it."""
        older = sorted(number for number in self.versions if number < self.version.number)
        return [self.versions[number] for number in dict.fromkeys(older[-1:] + older[:1])]

    def score(self, batch: Batch) -> None:
        on_policy = [some_targets(t, slice(t.on_policy_from, None)) for t in batch]
        log_probs = self.reference.log_probs(on_policy)
        self.rounding.measure(self.reference, on_policy, log_probs)
        self.scored += map(Scored, batch, on_policy, engine_minus(log_probs, on_policy))

    @property
    def gap(self) -> Gap:
        """Between the engine and the reference, over all that was scored."""
        return Gap.of([each.differences for each in self.scored])

    def off(self) -> list[Scored]:
        """The sequences that rounding does not account for, worst first."""
        limit = self.rounding.sequence_limit
        off = [each for each in self.scored if not each.gap.within(limit)]
        if not (off or self.gap.within(self.rounding.limit)):
            off = self.scored
        return sorted(off, key=lambda each: -each.gap.max)

    def choose_probe(self) -> None:
        limit, tokens = self.rounding.limit, 0
        for each in self.off():
            onset = each.onset(limit)
            window = some_targets(each.on_policy, slice(max(0, onset - TARGETS_BEFORE), onset + TARGETS_AFTER))
            tokens += window.targets[-1]
            if self.probe and (tokens > PROBE_TOKENS or len(self.probe) == PROBE_SEQUENCES):
                break
            self.probe.append(window)
        self.probe_log_probs = self.reference.log_probs(self.probe)
        on_probe = Rounding(self.dtype)
        on_probe.measure(self.reference, self.probe, self.probe_log_probs)
        self.probe_limit = Gap(*map(max, limit, on_probe.limit))

    def probe_gap(self, log_probs: Sequence[Floats] | None = None) -> Gap:
        return Gap.of(engine_minus(log_probs or self.probe_log_probs, self.probe))

    def accounts_for_gap(self, kind: str, change: str, log_probs: Sequence[Floats]) -> bool:
        """Whether these log-probs of the probe, which a changed reference gave, are the engine's."""
        left = self.probe_gap(log_probs)
        fits = left.within(self.probe_limit) and LEAST_GAIN * left.mean <= self.probe_gap().mean
        if fits or kind not in self.trials or left < self.trials[kind][1]:
            self.trials[kind] = change, left
        return fits
