"""Running one half of a job: the rollouts without a trainer, or the trainer on saved batches."""

from typing import Any, Self

from pydantic import model_validator

from relax.config.section import Section

STEP = "{rollout_id}"


class DebugSettings(Section):
    """One half of a job"""

    debug_rollout_only: bool = False
    """Start no trainer. The engines sample from --hf-checkpoint, and each step's batch is scored and saved."""
    debug_train_only: bool = False
    """Start no engine and no reward, and train on the batches of --load-debug-rollout-data."""
    save_debug_rollout_data: str | None = None
    """Save each step's batch in this folder, or as this file, where {rollout_id} stands for the step. Default under
    --debug-rollout-only: batches/ in the run directory."""
    load_debug_rollout_data: str | None = None
    """The batches to train on: their folder, or a file name as they were saved. A name without {rollout_id} is one
    batch for every step. Implies --debug-train-only."""

    @model_validator(mode="before")
    @classmethod
    def _saved_batches_need_no_engine(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {**values, "debug_train_only": True} if values.get("load_debug_rollout_data") else values

    @model_validator(mode="after")
    def _one_half(self) -> Self:
        if self.debug_rollout_only and self.debug_train_only:
            other = "--load-debug-rollout-data" if self.load_debug_rollout_data else "--debug-train-only"
            raise ValueError(f"--debug-rollout-only and {other} each leave out the other's half of the job. Give one.")
        if self.debug_train_only and not self.load_debug_rollout_data:
            raise ValueError("--debug-train-only needs the batches to train on, as --load-debug-rollout-data.")
        return self
