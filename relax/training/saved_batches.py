"""Saves each step's batch, and serves saved batches in place of rollouts."""

import logging
import operator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from relax.checkpoint.batches import read_batch, write_batch
from relax.config.debugging import STEP
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.rollout.scheduler import RolloutScheduler
from relax.rollout.sources import Sources, StepBatch
from relax.sample import Batch
from relax.tasks import in_background
from relax.training.plan import Plan
from relax.training.resuming import ON_SAVED_BATCHES
from relax.training.secret_tokens import without_secrets

logger = logging.getLogger(__name__)

FOLDER = "batches"


@dataclass(frozen=True)
class BatchFiles:
    name: Path
    """A folder, a name with STEP in it, or one file."""
    is_one_file: bool = False

    def of(self, step: int) -> Path:
        if self.is_one_file or STEP in str(self.name):
            return Path(str(self.name).replace(STEP, str(step)))
        return self.name / f"step-{step:06d}.npz"


def files_to_save(settings: Settings, run_dir: Path) -> BatchFiles | None:
    name = settings.save_debug_rollout_data or (settings.debug_rollout_only and str(run_dir / FOLDER))
    return BatchFiles(Path(name).expanduser().absolute()) if name else None


def files_to_load(settings: Settings) -> BatchFiles:
    name = Path(settings.load_debug_rollout_data or "").expanduser().absolute()
    return BatchFiles(name / FOLDER) if (name / FOLDER).is_dir() else BatchFiles(name, name.is_file())


def load_batch(files: BatchFiles, step: int, settings: Settings, config: Any) -> Batch:
    """Raises UsageError if this job could not have made it."""
    batch, vocabulary = read_batch(path := files.of(step)), config.get_text_config().vocab_size
    sampled = [t for t in batch if not t.is_example]
    if any(t.tokens.min() < 0 or t.tokens.max() >= vocabulary for t in batch):
        raise UsageError(f"{path} has token ids beyond this model's {vocabulary:,}, so it is from another model.")
    if not (sampled if settings.for_step(step).algorithm_spec.use_rollout else batch):
        raise UsageError(f"{path} has no sampled responses, which {settings.algorithm} trains on.")
    if settings.use_rollout_routing_replay and any(t.routed_experts is None for t in sampled):
        raise UsageError(f"{path} was sampled without --use-rollout-routing-replay, so it has no routing to replay.")
    if files.is_one_file and step > 1:  # The weights have moved on, so a log-prob gap would be no fault.
        batch = [replace(t, on_policy_from=len(t.targets)) for t in batch]
    if (
        settings.mask_offpolicy_in_partial_rollout
        and all(t.on_policy_from == len(t.targets) for t in batch)
        and sampled
    ):
        raise UsageError(f"{path} is from older weights, so --mask-offpolicy-in-partial-rollout would mask all of it.")
    return batch


class SavingSources(Sources):
    def __init__(self, plan: Plan, scheduler: RolloutScheduler, files: BatchFiles) -> None:
        super().__init__(plan.settings, scheduler, plan.demonstrations)
        self._tokenizer, self._files = plan.task.tokenizer, files

    async def next_batch(self, step: int) -> StepBatch:
        batch = await super().next_batch(step)
        safe = without_secrets(batch.trajectories, self._tokenizer)
        if changed := sum(map(operator.is_not, safe, batch.trajectories)):
            logger.warning("%d sequences of step %d hold a secret, which is saved as asterisks.", changed, step)
        await in_background(write_batch, self._files.of(step), safe)
        return batch


class SavedBatches(Sources):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.settings, None, None)
        self._config, self._files = plan.task.config, files_to_load(plan.settings)

    async def next_batch(self, step: int) -> StepBatch:
        return StepBatch(await in_background(load_batch, self._files, step, self._settings, self._config), None)

    def state(self) -> dict[str, Any]:
        return super().state() | {ON_SAVED_BATCHES: True}
