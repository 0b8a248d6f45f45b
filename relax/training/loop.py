"""The training loop. It is the same in one process and on a cluster, and at any staleness."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from relax.algorithms.schedules import kl_adjustment
from relax.backends.devices import peak_memory_gb
from relax.errors import Diverged, RelaxError, TrainerLost
from relax.progress import progress
from relax.rollout.evaluation import Evaluation
from relax.rollout.sources import Sources, StepBatch
from relax.sample import TrainResult
from relax.tasks import race
from relax.training.bad_steps import BadStepKeeper
from relax.training.gap_evidence import keep_gap_evidence
from relax.training.plan import Plan
from relax.training.protocols import Runtime
from relax.training.saving import Saver
from relax.training.step_logger import StepLogger
from relax.training.stopping import Halted, Stop

T = TypeVar("T")


class _Timer:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}

    async def __call__(self, metric: str, work: Awaitable[T]) -> T:
        """Adds the time that `work` takes to the metric."""
        started = time.perf_counter()
        result = await work
        self._seconds[metric] = self._seconds.get(metric, 0) + time.perf_counter() - started
        return result

    def metrics(self) -> dict[str, float]:
        whole = time.perf_counter() - self._started
        return self._seconds | {"step_time_s": whole - self._seconds.get("checkpoint_time_s", 0)}


@dataclass
class Loop:
    plan: Plan
    runtime: Runtime
    sources: Sources
    evaluate: Callable[[], Awaitable[Evaluation]]
    saver: Saver
    log: StepLogger
    bad_steps: BadStepKeeper
    stop: Stop
    step: int = 0
    """The last complete step."""
    kl_scale: float = 1.0
    _state: dict[str, Any] | None = None
    """The data position and the KL scale of that step, for its checkpoint. None while the weights are changing."""

    async def run(self) -> None:
        """After a failure that leaves the trainer sound, the last complete step is saved."""
        try:
            await self._train()
        except Diverged as error:
            raise Diverged(f"{error} {self.bad_steps.after_divergence()}") from None
        except TrainerLost:
            raise
        except Exception as error:
            try:
                await self._save(None)
                await self.saver.finish()
            except RelaxError as failure:
                error.add_note(f"The last step could not be saved: {failure}")
            raise
        await self.saver.finish()

    async def _train(self) -> None:
        settings = self.plan.settings
        if self.step == 0 and not settings.skip_eval_before_train:
            await self._evaluate()
        with progress("Training", settings.num_rollout, logged=False) as reached:
            while self.step < settings.num_rollout:
                reached(self.step)
                self.stop.raise_if_requested()
                await self._step(self.step + 1)
                score = await self._evaluate() if self._due(settings.eval_interval) else None
                if self.log.doctor.halt:
                    await self._halt()
                if self._due(settings.save_interval) or self.saver.is_time():
                    await self._save(score)

    async def _step(self, step: int) -> None:
        trainers, engines, timed = self.runtime.trainers, self.runtime.engines, _Timer()

        batch = await self._stoppable("the rollout", self.sources.next_batch(step))
        await timed("checkpoint_time_s", self.saver.wait_until_written())
        await timed("sync_time_s", engines.prepare_for_training())
        self._state = None
        result = await timed("optimization_time_s", trainers.train(batch.trajectories, step, self.kl_scale))
        try:
            await timed("sync_time_s", engines.update_weights(version=step))
            result.metrics.update(await self._peak_memory())
        finally:  # The step is complete even if its weights did not reach the engines.
            self._complete(step, batch, result, timed.metrics())

    def _complete(self, step: int, batch: StepBatch, result: TrainResult, times: dict[str, float]) -> None:
        settings, metrics = self.plan.settings, result.metrics | times | self.sources.progress()
        if settings.kl_target and "kl_mean" in metrics:
            metrics["kl_scale"], kl = self.kl_scale, metrics["kl_mean"]
            self.kl_scale *= kl_adjustment(kl, settings.kl_target, settings.samples_per_step, settings.kl_horizon)
        self.step, self._state = step, self.sources.state() | {"kl_scale": self.kl_scale}
        self.log.step(step, batch, result.advantages, metrics)
        if result.bad_update:
            self.bad_steps.keep(*result.bad_update, batch)
        keep_gap_evidence(self.plan, step, batch.trajectories, metrics)

    async def _peak_memory(self) -> dict[str, float]:
        peaks = {"controller": peak_memory_gb(), "rollout": self.runtime.engines.peak_memory_gb}
        peaks |= await self.runtime.reward_models.peak_memory_gb()
        return {f"peak_memory_gb.{role}": peak for role, peak in peaks.items() if peak}

    def _due(self, interval: int | None) -> bool:
        ends_a_phase = self.step in (self.plan.settings.num_rollout, self.plan.settings.sft_warmup_steps)
        return ends_a_phase or bool(interval and self.step % interval == 0)

    async def _evaluate(self) -> float | None:
        """Returns the score that ranks checkpoints."""
        if not self.plan.held_out:
            return None
        started = time.perf_counter()
        evaluation = await self._stoppable("the evaluation", self.evaluate())
        evaluation.metrics["eval_time_s"] = time.perf_counter() - started
        return self.log.evaluation(self.step, evaluation)

    async def _stoppable(self, what: str, work: Awaitable[T]) -> T:
        """Awaits work that a stop may cancel, and explains its time-out."""
        try:
            return await race(self.stop.wait(), work)
        except TimeoutError:
            where, seconds = await self.runtime.engines.explain_stall(), self.plan.settings.stall_timeout
            raise RelaxError(f"{what} stalled: no group finished in {seconds:g} s (--stall-timeout). {where}") from None

    async def _save(self, score: float | None) -> None:
        if self._state:
            await self.saver.begin(self.step, self._state, score)

    async def _halt(self) -> NoReturn:
        finding = self.log.doctor.halt
        assert finding
        await self.saver.finish()
        step = self.saver.before_onset()
        good = str(self.saver.folder(step)) if step else None
        self.log.recorder.log_event("halt", self.step, signature_id=finding.signature_id, checkpoint=good)
        advice = "No checkpoint is from before its onset: mend the cause, and start again in a new --run-dir."
        if good:
            advice = (
                f"The last checkpoint from before its onset is {good}. Mend the cause, and go on in a new --run-dir "
                f"with --hf-checkpoint {good}/model{', once exported' * bool(self.plan.settings.lora_rank)}."
            )
        raise Halted(f"halted by --doctor-halt. {finding.line()} {advice}")


class RolloutLoop(Loop):
    """Under --debug-rollout-only. The weights never change, so nothing is saved, or evaluated again."""

    async def _step(self, step: int) -> None:
        timed = _Timer()
        batch = await self._stoppable("the rollout", self.sources.next_batch(step))
        self.step = step
        self.log.step(step, batch, None, timed.metrics() | self.sources.progress() | await self._peak_memory())

    def _due(self, interval: int | None) -> bool:
        return False
