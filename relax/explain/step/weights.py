"""Chooses the weights that a bad update is run again on, and says how near they are to those that it had."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from relax.checkpoint.bad_steps import BadStep
from relax.checkpoint.export import find_checkpoint
from relax.errors import UsageError
from relax.explain.subject import Subject


@dataclass(frozen=True)
class Weights:
    folder: Path | None
    """A model, or under LoRA an adapter. None stands for the model that the run began with."""
    name: str
    distance: tuple[int, int] = (0, 0)
    """The whole steps between these and the update's own weights, and the further updates within its step."""
    is_later: bool = False
    checkpoint: Path | None = None

    @property
    def is_exact(self) -> bool:
        return self.distance == (0, 0)

    def describe(self) -> str:
        if self.is_exact:
            return f"{self.name}, which gave this gradient"
        counts = zip(self.distance, ("step", "update"), strict=True)
        away = " and ".join(f"{count} {unit}{'s' * (count > 1)}" for count, unit in counts if count)
        return f"{self.name}: {away} {'later' if self.is_later else 'earlier'} than the ones that gave this gradient"


def _candidates(subject: Subject, bad: BadStep, kept: Path) -> Iterator[Weights]:
    if bad.kept.startswith("weights") and (kept := kept / "model").is_dir():
        changed = bad.kept == "weights_after"
        yield Weights(kept, "the weights kept with the step", (0, int(changed)), changed)
    for step, folder in subject.checkpoints().items():
        later, model = step >= bad.step, folder / ("critic/model" if bad.role == "critic" else "model")
        distance = (step - bad.step, bad.applied_since) if later else (bad.step - 1 - step, bad.applied_before)
        yield Weights(model, f"the checkpoint of step {step}", distance, later, folder)
    yield Weights(None, "the initial model", (bad.step - 1, bad.applied_before))


def nearest_weights(subject: Subject, bad: BadStep, kept: Path) -> Weights:
    """`kept` is the step's folder. A damaged checkpoint is passed over. Too large an update shows only after it."""
    candidates, wants_later = _candidates(subject, bad, kept), bad.fault == "diverged"
    for weights in sorted(candidates, key=lambda each: (wants_later and not each.is_later, each.distance)):
        if not (weights.folder and (checkpoint := weights.checkpoint)):
            break
        with contextlib.suppress(UsageError):
            find_checkpoint(checkpoint, f"{weights.folder.relative_to(checkpoint)}/")
            break
    return weights


def how_to_get_exact_weights(bad: BadStep) -> str:
    if bad.kept == "weights_after":
        return "Under --optimizer-in-backward they change before the gradient's norm is known. Train without it."
    updates_away = {bad.step - 1: bad.applied_before, bad.step: bad.applied_since}
    steps = [step for step, away in updates_away.items() if step and not away]
    again = "resume from before the step with a higher --bad-steps-max-gb and enough free disk, so that they are kept."
    if not steps:
        return again.capitalize()
    return f"Put back the checkpoint of step {' or '.join(map(str, steps))}, which holds them, or {again}"
