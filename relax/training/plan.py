"""A run that has passed its checks: all that a runtime needs to start it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relax.backends import models
from relax.checkpoint.identity import identity_of, refuse_changes
from relax.checkpoint.store import Checkpoint
from relax.config.debugging import STEP
from relax.config.settings import Settings
from relax.data.mixture import Prompts, stream_of
from relax.data.prompts import PromptSet
from relax.errors import UsageError
from relax.rollout.scheduler import Score
from relax.training.layout import Layout
from relax.training.resuming import ON_SAVED_BATCHES, checkpoint_to_resume
from relax.training.task import Task

Report = list[tuple[str, str]]
"""Lines for the user, each with its heading."""


@dataclass(frozen=True)
class Plan:
    settings: Settings
    task: Task
    prompts: Prompts
    held_out: dict[str, PromptSet]
    run_dir: Path
    layout: Layout
    """For this machine's GPUs. The Ray runtime plans again, for the cluster's."""
    report: Report
    scoring: Callable[[Score], Score] = lambda score: score
    """Wraps the scoring of training samples, for a rehearsal."""
    demonstrations: PromptSet | None = None
    """The rows of --sft-data."""
    scales: dict[str, str] = field(default_factory=lambda: {"reward": ""})
    """The fingerprints of the reward and of the held-out score, which a checkpoint keeps."""

    def identity(self) -> dict[str, Any]:
        s = self.settings
        reference = models.model_folder(s.reference_model) if s.needs_reference else None
        return identity_of(s, models.model_folder(s.hf_checkpoint), reference)

    def checkpoint_to_resume(self) -> Checkpoint | None:
        """The run's own latest checkpoint, or else that of --load. Raises if resuming it would corrupt the run."""
        if checkpoint := checkpoint_to_resume(self.settings, self.run_dir):
            refuse_changes(checkpoint.state["identity"], self.identity(), checkpoint.folder)
            if checkpoint.state.get(ON_SAVED_BATCHES) and not self.settings.debug_train_only:
                raise UsageError(
                    f"{checkpoint.folder} was trained on saved batches, so it has no position in the data. To start "
                    "from its weights, give its exported model as --hf-checkpoint."
                )
            supply, examples = checkpoint.state["supply"], checkpoint.state.get("examples")
            cursors = (
                [(self.prompts, supply["stream"]), (self.demonstrations, examples)]
                if supply
                else [(self.prompts, examples)]
            )
            for rows, cursor in cursors:
                if rows and cursor:
                    stream_of(rows, self.settings).restore(cursor)
        return checkpoint


def export_folder(settings: Settings, step: int) -> Path | None:
    name = (settings.save_hf or "").replace(STEP, str(step))
    return Path(name).expanduser() if name and not settings.debug_rollout_only else None


def format_report(report: Report) -> str:
    return "\n".join(f"{heading:14} {text}" for heading, text in report)
