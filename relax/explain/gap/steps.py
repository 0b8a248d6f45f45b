"""Chooses the step to examine, or says why there is none."""

import math

from relax.errors import UsageError
from relax.explain.gap.versions import Version
from relax.explain.subject import Subject
from relax.record.layout import Row
from relax.training.gap_evidence import FOLDER, STEP_BYTES, KeptStep, gap_size, kept_steps

NEARLY_AS_LARGE = 0.25


def has_gap(row: Row) -> bool:
    return all(isinstance(row.get(name), int | float) for name in ("logprob_gap_mean", "logprob_gap_max"))


def examinable_steps(subject: Subject, rows: dict[int, Row], step: int | None) -> list[KeptStep]:
    """Those with tokens on disk, or only `step`. Raises UsageError if there is none."""
    path, measured = subject.path, {number: row for number, row in rows.items() if has_gap(row)}
    if not subject.settings.algorithm_spec.use_rollout:
        raise UsageError(
            f"{path} has no gap to explain: {subject.settings.algorithm} samples nothing, so the run has no engine."
        )
    if not measured:
        raise UsageError(
            f"{path} has no gap to explain: no step has recorded logprob_gap_mean. That needs a completed step that "
            "trained the policy on tokens from the trainer's own version of the weights, with the engine's log-probs."
        )
    kept = [each for each in kept_steps(path) if each.step in measured]
    if not kept:
        worst = max(measured.values(), key=gap_size)
        remedy = "with this version of Relax" if subject.settings.record_samples else "without --record-samples 0"
        raise UsageError(
            f"{path} has kept no tokens in {FOLDER}/, and an experiment needs them. Train one more step {remedy}: "
            f"resume the run with a higher --num-rollout. Its largest gap, at step {worst['step']}, was "
            f"{worst['logprob_gap_mean']:.2g} on average and {worst['logprob_gap_max']:.2g} at most."
        )
    if step is not None and step not in (numbers := [each.step for each in kept]):
        raise UsageError(f"{path} has not kept the tokens of step {step}, but of {', '.join(map(str, numbers))}.")
    if not (kept := [each for each in kept if each.kept and step in (None, each.step)]):
        raise UsageError(
            f"no sample was kept: each holds a secret, or is over {STEP_BYTES >> 20} MiB with its media and experts. "
            "Train one step without secrets in the prompts, or with shorter responses or smaller media."
        )
    return kept


def most_telling(kept: list[KeptStep], versions: dict[int, Version]) -> KeptStep:
    """The largest gap, or one nearly as large whose weights are on disk. A gap that is not finite comes last."""
    kept = [each for each in kept if math.isfinite(each.gap)] or kept
    large = [each for each in kept if each.gap >= NEARLY_AS_LARGE * max(other.gap for other in kept)]
    return max(large, key=lambda each: (each.step - 1 in versions, each.gap))
