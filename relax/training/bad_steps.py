"""Stores the bad update that the trainer has found, and points the user to `relax explain`."""

import logging
import operator
import shlex
from pathlib import Path

from relax.checkpoint.bad_steps import BadStep, BadStepStore
from relax.checkpoint.scores import loss_fingerprints
from relax.errors import RelaxError
from relax.masking import masked_settings
from relax.record import Recorder
from relax.rollout.sources import StepBatch
from relax.sample import Batch
from relax.training.plan import Plan
from relax.training.saving import save_companions
from relax.training.secret_tokens import without_secrets

logger = logging.getLogger(__name__)


def explain_command(run_dir: Path, option: str) -> str:
    return f"`relax explain {shlex.quote(str(run_dir))} {option}`"


class BadStepKeeper:
    def __init__(self, plan: Plan, recorder: Recorder, resumed_at: int, model_fingerprint: str) -> None:
        self._plan, self._recorder, self._store = plan, recorder, BadStepStore(plan.run_dir)
        self._store.withdraw_after(resumed_at)
        self._fingerprints = loss_fingerprints(plan.settings) | {"hf_checkpoint": model_fingerprint}
        self._said_full = not plan.settings.keep_bad_steps

    def keep(self, bad: BadStep, batch: Batch, whole: StepBatch) -> None:
        """`batch` is the update's, and `whole` the step's. The run goes on if this fails."""
        if bad.kept != "nothing":
            try:
                self._write(bad, batch, whole)
            except (RelaxError, OSError) as error:
                self._store.discard_unfinished()
                logger.warning("Step %d could not be kept: %s", bad.step, error)
                bad.kept = "nothing"
            else:
                command = explain_command(self._plan.run_dir, f"--step {bad.step}")
                logger.warning("Kept step %d, in which %s. %s finds the cause.", bad.step, bad.symptom(), command)
        elif not self._said_full:
            self._said_full = True
            logger.warning(
                "Step %d, in which %s, is not kept: %s has no room for it (--keep-bad-steps, --bad-steps-max-gb). "
                "This is said only once.",
                *(bad.step, bad.symptom(), self._store.root),
            )
        self._recorder.log_event("bad_step", bad.step, fault=bad.fault, symptom=bad.symptom(), kept=bad.kept)

    def _write(self, bad: BadStep, batch: Batch, whole: StepBatch) -> None:
        bad.settings = masked_settings(self._plan.settings.model_dump(mode="json"))
        bad.fingerprints, bad.rows = self._fingerprints, dict(whole.rollout.rows) if whole.rollout else {}
        bad.examples = -min((t.group for t in whole.trajectories if t.is_example), default=0)
        safe = without_secrets(batch, self._plan.task.tokenizer)
        bad.masked_samples = sum(map(operator.is_not, safe, batch))
        if (model := self._store.staged / "model").is_dir():
            save_companions(self._plan, model)
        self._store.commit(bad, safe)

    def after_divergence(self) -> str:
        """What to run when the engine's log-probs are NaN."""
        if not (worst := list(self._store.severities())):
            command = explain_command(self._plan.run_dir, "--gap")
            return f"No bad update was kept. {command} compares the engine with the trainer."
        return f"{explain_command(self._plan.run_dir, f'--step {worst[0]}')} examines the worst update before it."
