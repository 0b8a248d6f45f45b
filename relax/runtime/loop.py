"""The training loop. It is the same on a laptop and on a cluster, and at any staleness."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from relax.algorithms.schedules import kl_adjustment
from relax.backends.devices import peak_memory_gb
from relax.errors import Diverged, RelaxError
from relax.preflight.plan import Plan
from relax.progress import progress
from relax.rollout.sources import Draw, Sources
from relax.runtime.engines import Engines
from relax.runtime.failures import Lost
from relax.runtime.graders import Graders
from relax.runtime.journal import Journal
from relax.runtime.saving import Saver
from relax.runtime.stopping import Halted, Stop
from relax.runtime.trainers import Trainers
from relax.sample import Lesson
from relax.tasks import unless


@dataclass
class Loop:
    plan: Plan
    sources: Sources
    trainers: Trainers
    engines: Engines
    graders: Graders
    saver: Saver
    journal: Journal
    evaluate: Callable[[], Awaitable[dict[str, float]]]
    stop: Stop
    step: int = 0
    """The last step that is complete."""
    kl_scale: float = 1.0
    _state: dict[str, Any] | None = None
    """What a checkpoint of that step holds besides the trainer. None while the weights are not that step's."""

    async def run(self) -> None:
        try:
            await self._train()
        except (Lost, Diverged):
            raise
        except Exception as stop:
            try:
                await self._save(None)
                await self.saver.finish()
            except RelaxError as failure:
                stop.add_note(f"The last step could not be saved: {failure}")
            raise
        await self.saver.finish()

    async def _train(self) -> None:
        settings = self.plan.settings
        if self.step == 0 and not settings.skip_eval_before_train:
            await self._evaluate()
        with progress("Training", settings.num_rollout, logged=False) as reached:
            while self.step < settings.num_rollout:
                reached(self.step)
                await self._step()
                score = await self._evaluate() if self._due(settings.eval_interval) else None
                if self.journal.doctor.halt:
                    await self._halt()
                if self._due(settings.save_interval) or self.saver.is_time():
                    await self._save(score)

    async def _step(self) -> None:
        step, started = self.step + 1, time.perf_counter()
        draw = await self._draw(step)
        gathered = time.perf_counter()
        await self.saver.trainer_free()
        metrics: dict[str, Any] = {"checkpoint_time_s": time.perf_counter() - gathered}
        lesson = None
        try:
            async with self.engines.publishing(step, metrics):
                self._state = None
                lesson = await self.trainers.train(draw.batch, step, self.kl_scale)
            metrics |= await self.graders.peak_memory()
        finally:
            if lesson:  # The step is whole, even if its weights did not reach the engines.
                metrics["step_time_s"] = time.perf_counter() - started - metrics["checkpoint_time_s"]
                self._complete(draw, lesson, metrics)

    def _complete(self, draw: Draw, lesson: Lesson, metrics: dict[str, Any]) -> None:
        settings = self.plan.settings
        if settings.kl_target and "kl_mean" in lesson.metrics:
            metrics["kl_scale"] = self.kl_scale
            kl = lesson.metrics["kl_mean"]
            self.kl_scale *= kl_adjustment(kl, settings.kl_target, settings.samples_per_step, settings.kl_horizon)
        self.step += 1
        self._state = self.sources.state() | {"kl_scale": self.kl_scale}
        metrics |= self.sources.progress() | {"peak_memory_gb.controller": peak_memory_gb()}
        self.journal.step(self.step, draw, lesson.advantages, lesson.metrics | metrics)

    def _due(self, interval: int | None) -> bool:
        ends_a_phase = self.step in (self.plan.settings.num_rollout, self.plan.settings.sft_warmup_steps)
        return ends_a_phase or bool(interval and self.step % interval == 0)

    async def _draw(self, step: int) -> Draw:
        self.stop.raise_if_requested()
        try:
            return await unless(self.stop.wait(), self.sources.draw(step))
        except TimeoutError:
            await self._stalled("the rollout")

    async def _evaluate(self) -> float | None:
        """No weights are published meanwhile, so it reads one version."""
        if not self.plan.held_out:
            return None
        started = time.perf_counter()
        try:
            metrics = await unless(self.stop.wait(), self.evaluate())
        except TimeoutError:
            await self._stalled("the evaluation")
        return self.journal.evaluation(self.step, metrics | {"eval_time_s": time.perf_counter() - started})

    async def _stalled(self, what: str) -> NoReturn:
        await self.engines.dump_stacks()
        seconds = self.plan.settings.stall_timeout
        raise RelaxError(
            f"{what} stalled: no group finished in {seconds:g} s (--stall-timeout). The engines' stacks are above."
        )

    async def _save(self, score: float | None) -> None:
        if self._state:
            await self.saver.begin(self.step, self._state, score)

    async def _halt(self) -> NoReturn:
        finding = self.journal.doctor.halt
        assert finding
        await self.saver.finish()
        step = self.saver.before_onset()
        good = str(self.saver.folder(step)) if step else None
        self.journal.recorder.log_event("halt", self.step, signature_id=finding.signature_id, checkpoint=good)
        advice = "No checkpoint is from before its onset: mend the cause, and start again in a new --run-dir."
        if good:
            advice = (
                f"The last checkpoint from before its onset is {good}. Mend the cause, and go on in a new --run-dir "
                f"with --hf-checkpoint {good}/model{', once exported' * bool(self.plan.settings.lora_rank)}."
            )
        raise Halted(f"halted by --doctor-halt. {finding.line()} {advice}")
