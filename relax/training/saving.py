"""Saves checkpoints while the run goes on."""

import asyncio
import logging
import shutil
import time
from pathlib import Path
from typing import Any

from relax.backends.models import COMPANION_FILES, model_folder
from relax.checkpoint.store import CheckpointStore
from relax.errors import RelaxError, TrainerLost
from relax.tasks import cancel, in_background
from relax.training.plan import Plan
from relax.training.protocols import TrainerGroup
from relax.training.step_logger import StepLogger

logger = logging.getLogger(__name__)

# The doctor finds a fault some steps after its onset, so --doctor-halt keeps a checkpoint of about each of these ages.
AGES_KEPT_FOR_HALTING = (8, 32, 128)
SAVING_SHARE = 0.04
"""The largest share of a run's time for which timed saves may block the trainer."""


def save_companions(plan: Plan, model: Path) -> None:
    """The tokenizer, and the other files that a model's folder needs beside its weights."""
    plan.task.tokenizer.save_pretrained(model)
    source = model_folder(plan.settings.hf_checkpoint)
    for file in (file for pattern in COMPANION_FILES for file in source.glob(pattern)):
        shutil.copyfile(file, model / file.name)


class Saver:
    """The trainer writes while the engines generate. Checksums, fsync and the commit run in the background."""

    def __init__(self, plan: Plan, trainers: TrainerGroup, log: StepLogger, saved_step: int) -> None:
        self._plan, self._trainers, self._log = plan, trainers, log
        self.identity = plan.identity()
        self._store, self._basis = CheckpointStore(plan.run_dir), {"identity": self.identity, **plan.scales}
        self._last_begun, self._last_took = time.monotonic(), 0.0
        self._saved_step = saved_step
        self._written = asyncio.Event()
        self._written.set()
        self._task: asyncio.Task[None] | None = None

    def is_time(self) -> bool:
        """For a run without --save-interval. A save that is slow stretches the time between two."""
        settings = self._plan.settings
        wait = max(60 * settings.save_minutes, self._last_took / SAVING_SHARE)
        return settings.save_interval is None and time.monotonic() - self._last_begun >= wait

    async def begin(self, step: int, state: dict[str, Any], score: float | None) -> None:
        await self.finish()
        if step > self._saved_step:
            self._saved_step, self._last_begun = step, time.monotonic()
            self._written.clear()
            self._task = asyncio.create_task(self._save(step, state | self._basis, score))

    async def wait_until_written(self) -> None:
        """Returns when the weights may change again. Raises if a save has failed."""
        await self._written.wait()
        if self._task and self._task.done():
            await self.finish()

    async def finish(self) -> None:
        task, self._task = self._task, None
        if task:
            await task

    async def close(self) -> None:
        """Commits a checkpoint that is already written, whatever else has failed, and cancels one that is not."""
        if self._task and self._written.is_set():
            await asyncio.wait([self._task])
        if self._task:
            await cancel(self._task)

    def before_onset(self) -> int | None:
        """The newest checkpoint from before the doctor's findings. Step N's metrics describe checkpoint N - 1."""
        onset = self._log.doctor.earliest_onset
        return next((saved for saved in self._store.folders() if onset is not None and saved < onset - 1), None)

    def folder(self, step: int) -> Path:
        return self._store.folders()[step]

    async def _save(self, step: int, state: dict[str, Any], score: float | None) -> None:
        started = time.perf_counter()
        try:
            staged = self._store.staging()
            await self._trainers.save(staged)
            self._last_took = time.perf_counter() - started
            self._written.set()
            folder = await in_background(self._commit, staged, step, state, score, self._kept_for_halting(step))
        except TrainerLost:
            raise
        except Exception as error:
            self._store.discard_unfinished()
            last = next(iter(self._store.folders().values()), None)
            whole = f"{last} is whole, and the same command resumes from it" if last else "There is no earlier one"
            raise RelaxError(
                f"a checkpoint could not be saved in {self._store.root}. {whole}. The cause: {error}"
            ) from None
        finally:
            self._written.set()
        self._log.recorder.log_event("checkpoint", step, path=str(folder), seconds=time.perf_counter() - started)
        logger.info("Saved %s", folder)

    def _commit(self, staged: Path, step: int, state: dict[str, Any], score: float | None, kept: list[int]) -> Path:
        save_companions(self._plan, staged / "model")
        self._log.recorder.flush()  # A checkpoint must never be ahead of the metrics.
        folder = self._store.commit(staged, step, state, score)
        self._store.prune(self._plan.settings.keep_checkpoints, [*kept, self._plan.settings.sft_warmup_steps])
        return folder

    def _kept_for_halting(self, step: int) -> list[int]:
        if not self._plan.settings.doctor_halt:
            return []
        saved = sorted(self._store.folders())
        kept = [s for s in saved if s == self.before_onset()]
        for age in AGES_KEPT_FOR_HALTING:
            # The first of each span of `age` steps, for this span and the last: one of the two is at least that old.
            for span in (step // age - 1, step // age):
                kept += [s for s in saved if s // age == span][:1]
        return kept
