"""The roles as plain objects in this process: one trainer rank, one engine, and the reward models."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from relax.backends.factory import make_engine
from relax.backends.learner import Learner
from relax.backends.protocols import Completion, Rank, Request
from relax.backends.reward_models import LocalRewardModels
from relax.backends.sync import Sender, WeightBucket, make_sender
from relax.backends.sync.zero_copy import can_share
from relax.checkpoint.store import Checkpoint
from relax.config.settings import Settings
from relax.errors import TrainerLost
from relax.jobs.stacks import key_in_process, submission_id
from relax.progress import without_bars
from relax.record import Recorder
from relax.rollout.openai_api import AgentSessions
from relax.runtime.monitor import Monitor, trainer_stalled
from relax.sample import Batch, TrainResult
from relax.stacks.listener import note_progress
from relax.stacks.snapshot import ALL_ROLES
from relax.tasks import in_background
from relax.training import wiring
from relax.training.layout import Layout
from relax.training.plan import Plan
from relax.training.stopping import Stop

logger = logging.getLogger(__name__)
T = TypeVar("T")


class LocalTrainer:
    def __init__(self, settings: Settings, layout: Layout) -> None:
        self._settings, self.device = settings, "cuda:0" if layout.trainer_on_gpu else "cpu"
        self.both_fit = False
        self.monitor = Monitor(key_in_process(), ALL_ROLES, settings.stall_timeout)

    def offload(self) -> None:
        self.both_fit = self.learner.offload()

    def load(self, checkpoint: Checkpoint | None) -> None:
        self.learner = Learner(self._settings, Rank(device=self.device))
        if checkpoint:
            self.learner.load(checkpoint.folder)

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        """At staleness 0 nothing else has work to do, so the call stays on the caller's thread."""
        async with self.in_time(method.__name__):
            if self._settings.max_staleness:
                return await in_background(method, *arguments)
            with torch.enable_grad():  # The caller, or a reward that runs a model, may have turned gradients off.
                return method(*arguments)

    @contextlib.asynccontextmanager
    async def in_time(self, action: str) -> AsyncIterator[None]:
        """Holds work to --stall-timeout, whether it blocks the event loop or not."""
        opening = trainer_stalled(seconds := self._settings.stall_timeout, action)
        try:
            async with asyncio.timeout(seconds) as limit:
                with self.monitor.blocking(opening):
                    yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise TrainerLost(f"{opening} {await self.monitor.explain_stall()}") from None
        note_progress()

    async def train(self, batch: Batch, step: int, kl_scale: float) -> TrainResult:
        return await self._call(self.learner.train, batch, step, kl_scale)

    async def assess(self, batch: Batch) -> dict[str, float]:
        return await self._call(self.learner.assess, batch)

    async def save(self, folder: Path) -> None:
        await self._call(self.learner.save, folder)


class LocalEngine:
    def __init__(self, settings: Settings, layout: Layout, trainer: LocalTrainer) -> None:
        self._settings, self._layout, self._trainer = settings, layout, trainer
        self._engine: Any = None
        self._sender: Sender | None = None

    def load(self) -> None:
        url = next(iter(self._settings.sglang_urls), None)
        self._engine = make_engine(self._settings, self._layout.gpus_per_engine, url)

    @property
    def peak_memory_gb(self) -> float | None:
        return self._engine and self._engine.peak_memory_gb()

    async def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        started = time.perf_counter()
        groups = await self._engine.generate(requests)
        seconds = time.perf_counter() - started
        return [[replace(completion, seconds=seconds) for completion in group] for group in groups]

    async def prepare_for_training(self) -> None:
        if self._layout.colocate or (self._engine and self._settings.mask_offpolicy_in_partial_rollout):
            await self._pause()
        if self._layout.colocate:
            await self._engine.offload(keep_weights=self._trainer.both_fit)
            self._trainer.learner.onload()

    async def update_weights(self, version: int) -> None:
        if self._layout.colocate:
            self._trainer.offload()
            await self._engine.onload()
        if self._engine:
            async with self._trainer.in_time("send weights"):
                await self.send_weights(version)

    async def send_weights(self, version: int) -> None:
        await self._pause()
        weights = self._trainer.learner.policy.named_weights()
        if self._settings.rollout_backend == "torch":
            await self._engine.load_tensors(weights, share=can_share(self._settings, self._trainer.device))
        else:
            await self._send_to_server(weights)
        await self._engine.finish_update(version)

    async def _send_to_server(self, weights: Any) -> None:
        loop, scratch = asyncio.get_running_loop(), Path(self._settings.run_dir or ".", ".sync")

        def deliver(buckets: list[WeightBucket]) -> Callable[[], object]:
            return asyncio.run_coroutine_threadsafe(self._engine.load_weights(buckets[0]), loop).result

        self._sender = self._sender or make_sender(
            self._settings, [self._engine.receiver], device=self._trainer.device, address="127.0.0.1", scratch=scratch
        )
        await in_background(self._sender.send, weights, deliver)

    async def _pause(self) -> None:
        interrupt = [self._engine.abort()] if self._settings.partial_rollout else []
        await asyncio.gather(self._engine.begin_update(), *interrupt)

    async def explain_stall(self) -> str:
        return await self._trainer.monitor.explain_stall()

    async def close(self) -> None:
        if self._engine:
            await self._engine.close()
        if self._sender:
            self._sender.close()


class LocalRuntime:
    """Without a recorder it only evaluates, and loads just the trainer or the engine."""

    def __init__(
        self, settings: Settings, layout: Layout, checkpoint: Checkpoint | None = None, recorder: Recorder | None = None
    ) -> None:
        self._settings, self._layout, self._checkpoint, self._recorder = settings, layout, checkpoint, recorder
        self.trainers = LocalTrainer(settings, layout)
        self.engines = LocalEngine(settings, layout, self.trainers)
        self.reward_models = LocalRewardModels(settings, {each.role: each.gpus for each in layout.served})
        self.sessions = AgentSessions()
        self.dtype = settings.dtype_on(self.trainers.device)

    async def start(self) -> None:
        layout, recorder = self._layout, self._recorder
        self.reward_models.load()
        if layout.ranks and (recorder or not layout.engines):
            self.trainers.load(self._checkpoint)
        if layout.colocate:  # An engine may need the memory to load.
            self.trainers.offload()
        if layout.engines:
            self.engines.load()
        if recorder:
            if layout.ranks:
                recorder.log_event("trainer_started", dtype=self.dtype, pids=[os.getpid()])
            for served in layout.served:
                recorder.log_event("grader_started", role=served.role, pid=os.getpid())
            if layout.engines and layout.ranks:
                await self.engines.send_weights(self._checkpoint.step if self._checkpoint else 0)
            if layout.engines:
                recorder.log_event("engine_started", slot=0, pid=os.getpid())
            self.trainers.monitor.start_watchdog()
            logger.info("Started %s, in this process.", layout)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            if self._settings.cpu_threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._settings.cpu_threads)
            monitor = self.trainers.monitor
            stack.push_async_callback(monitor.wind_up, self.reward_models.close)
            stack.push_async_callback(monitor.wind_up, self.engines.close)
            if self._recorder:
                stack.enter_context(monitor)
                monitor.announce(self._recorder, submission_id(), one_machine=True)
            if any(each.has_agent for each in self._settings.variants()):
                from relax.runtime.routes import agent_routes, serving

                self.sessions.url = await stack.enter_async_context(serving(agent_routes(self.sessions)))
            yield


async def run_in_process(plan: Plan, checkpoint: Checkpoint | None, recorder: Recorder, stop: Stop) -> None:
    runtime = LocalRuntime(plan.settings, plan.layout, checkpoint, recorder)
    with without_bars():  # A bar would draw over a debugger's prompt.
        async with runtime.opened():
            await wiring.train(plan, runtime, checkpoint, recorder, stop)
