"""`relax explain RUN --step N`: runs a bad update again, and bisects to its cause."""

import math
from pathlib import Path
from typing import Any

from relax.checkpoint.bad_steps import BadStepStore
from relax.errors import UsageError
from relax.explain.explanation import Explanation
from relax.explain.subject import Subject, open_run, usable_settings
from relax.record import Run
from relax.record.layout import Row
from relax.record.text import number

NORMS = ("grad_norm", "value_grad_norm")


def explain_step(
    run_dir: Path, step: int | None, changes: dict[str, Any] | None = None, *, trust_code: bool = False
) -> Explanation:
    """Without a step, it takes the worst that was kept. `changes` replace settings of the run."""
    run = open_run(run_dir)
    store = BadStepStore(run.path)
    kept = list(store.severities())
    if (step := next(iter(kept), None) if step is None else step) not in kept:
        return _nothing_kept(run, step, sorted(kept))
    bad, folder = store.read(step), store.folders()[step]
    settings = usable_settings(bad.settings, changes or {}, None if trust_code else folder)
    from relax.explain.step.experiment import Experiment

    return Experiment(Subject(run, settings), bad, folder).run()


def _symptoms(run: Run, rows: dict[int, Row]) -> dict[int, str]:
    """By step. A run from an earlier release has only its metrics."""
    norms = ((step, row.get(name)) for step, row in rows.items() for name in NORMS)
    found = {step: "the gradient was not finite" for step, n in norms if isinstance(n, float) and not math.isfinite(n)}
    events = (event for event in run.events() if event.get("kind") == "bad_step")
    return found | {event["step"]: event.get("symptom", "an update was bad") for event in events}


def _nothing_kept(run: Run, step: int | None, kept: list[int]) -> Explanation:
    rows = {row["step"]: row for row in run.steps() if any(name in row for name in NORMS)}
    symptoms, others = _symptoms(run, rows), f" It kept these steps: {', '.join(map(str, kept))}." if kept else ""
    if (step := min(symptoms, default=None) if step is None else step) is None:
        summary = f"Nothing to explain: in {len(rows)} steps, every gradient was finite and none spiked."
        return Explanation("none", summary, False, advice="--gap compares the engine with the trainer.")
    if step in symptoms:
        raise UsageError(
            f"in step {step}, {symptoms[step]}, but {run.path} does not hold that step's batch.{others} To get it, "
            "resume from a checkpoint before the step, in a new --run-dir or with a higher --keep-bad-steps and "
            "--bad-steps-max-gb."
        )
    if step not in rows:
        trained = f"It has steps {min(rows)} to {max(rows)}" if rows else "It has completed none"
        raise UsageError(f"{run.path} has no step {step}. {trained}.{others}")
    norms = {name: rows[step][name] for name in NORMS if name in rows[step]}
    measured = ", ".join(f"{name} {number(value)}" for name, value in norms.items())
    summary = f"Nothing to explain: the gradient of step {step} was finite, and the run saw no spike ({measured})."
    return Explanation("none", summary + others, False, step, facts=norms)
