"""Runs every detector over a history, and ranks what they find."""

import heapq
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relax.config.doctor import Thresholds, read_thresholds
from relax.doctor.detectors.learning_signal import unmoved_reward
from relax.doctor.findings import RANK, SIDE_EFFECTS, Diagnosis, Finding, Solved
from relax.doctor.history import POSITIONAL, CannotJudge, History, NotApplicable
from relax.doctor.progress import Progress
from relax.doctor.series import Values
from relax.doctor.signatures import SIGNATURES
from relax.errors import UsageError
from relax.record import Run

SAMPLES_SHOWN = 3
STEPS_SEARCHED = 50
# With one of these, a high reward does not show that the task is solved.
FALSE_SUCCESS = ("REWARD_HACK_LENGTH", "FORMAT_GAMING", "HELDOUT_DIVERGENCE", "SOURCE_REGRESSION")
EVERY_STEP = ("reward_mean", "reward_std", "entropy_mean", "kl_mean", "adv_std", "grad_norm", "completion_len_mean")


def diagnose(run: Run, thresholds: Thresholds | Mapping[str, float] | None = None) -> Diagnosis:
    """Diagnoses a recording. A mapping of `thresholds` overrides those that the run itself was given."""
    limits = resolve_thresholds(run.settings, thresholds)
    columns, notes = _columns_of(run)
    diagnosis = examine(History(columns, settings_of(run), limits))
    findings = [replace(finding, samples=_samples_of(run, finding)) for finding in diagnosis.findings]
    return replace(diagnosis, findings=findings, notes=run.problems + notes)


def settings_of(run: Run) -> dict[str, Any]:
    """The run's settings, with the dtype that `auto` resolved to when its trainer started."""
    started = [event for event in run.events() if event["kind"] == "trainer_started" and "dtype" in event]
    return run.settings | ({"dtype": started[-1]["dtype"]} if started else {})


def resolve_thresholds(settings: Mapping[str, Any], given: Thresholds | Mapping[str, float] | None) -> Thresholds:
    if isinstance(given, Thresholds):
        return given
    own = settings.get("doctor_thresholds")
    # A later Relax may have recorded a threshold that this one lacks.
    known = {name: own[name] for name in Thresholds.model_fields if name in own} if isinstance(own, Mapping) else {}
    try:
        return read_thresholds(known | dict(given or {}))
    except ValueError as error:
        raise UsageError(str(error)) from None


def examine(history: History) -> Diagnosis:
    findings, not_judged, judged = [], {}, 0
    for name, signature in SIGNATURES.items():
        try:
            finding = signature.detect(history)
        except CannotJudge as reason:
            not_judged[name] = str(reason)
            continue
        except NotApplicable:
            continue
        judged += 1
        if finding:
            findings.append(replace(finding, signature_id=name, suggested_actions=list(signature.remedies)))
    findings, solved = _in_light_of(history.progress, ranked(findings))
    return Diagnosis(findings, not_judged, unmoved_reward=unmoved_reward(history), judged=judged, solved=solved)


def _in_light_of(progress: Progress, findings: list[Finding]) -> tuple[list[Finding], Solved | None]:
    """Drops the side effects of a solved task, or says why a high reward does not excuse them."""
    if progress.solved and not any(f.signature_id in FALSE_SUCCESS and f.severity != "info" for f in findings):
        return [finding for finding in findings if not finding.is_side_effect], progress.solved
    first = next((finding for finding in findings if finding.signature_id in SIDE_EFFECTS), None)
    if first and progress.doubt:
        doubted = replace(first, explanation=f"{first.explanation} The mean reward is high, but {progress.doubt}.")
        findings = [doubted if finding is first else finding for finding in findings]
    return findings, None


def ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-RANK[finding.severity], finding.first_step))


def _columns_of(run: Run) -> tuple[dict[str, tuple[Values, Values]], list[str]]:
    arrays = dict(run.columns())
    steps = arrays.pop("step")
    if (positional := run.vectors().get(POSITIONAL)) is not None:
        arrays |= {f"{POSITIONAL}.{i}": values for i, values in enumerate(positional.T)}
    given = {name: ~np.isnan(values) for name, values in arrays.items()}
    # In a column, NaN also stands for "not recorded". Reading the rows settles which, and is slow, so it is done only
    # for a step that trained and whose nan_count does not tell.
    unsure = given.get("reward_mean", steps > 0) & ~(arrays.get("nan_count", np.zeros(len(steps))) > 0)
    for name in ("loss", "grad_norm"):
        if name in given and (unsure & ~given[name]).any():
            recorded = [row["step"] for row in run.steps() if isinstance(row.get(name), float)]
            given[name] |= np.isin(steps, recorded)
    gappy = sorted(name for name in EVERY_STEP if name in given and (unsure & ~np.isfinite(arrays[name])).any())
    notes = [f"steps where these are missing or not finite were left out: {', '.join(gappy)}"] if gappy else []
    return {name: (steps[given[name]], values[given[name]]) for name, values in arrays.items()}, notes


def _samples_of(run: Run, finding: Finding) -> list[dict[str, Any]]:
    """Picks samples from the finding's latest steps, where the problem is clearest."""
    relevance = SIGNATURES[finding.signature_id].relevance
    if relevance is None:
        return []
    first = max(finding.first_step, finding.last_step - STEPS_SEARCHED)
    samples, sources = run.iter_samples(range(first, finding.last_step + 1)), finding.sources
    return heapq.nlargest(
        SAMPLES_SHOWN,
        (sample for sample in samples if not sources or sample.get("source") == sources[0]),
        key=lambda sample: (relevance(sample), sample["step"]),
    )
