"""The trainer's ranks, as the controller sees them."""

import asyncio
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import ray
from ray.exceptions import RayActorError, RayError

from relax.backends.megatron.environment import environment
from relax.backends.protocols import Rank
from relax.backends.stragglers import Stragglers
from relax.config.settings import Settings
from relax.errors import RelaxError, TrainerLost
from relax.runtime.monitor import trainer_stalled
from relax.runtime.ray import stalls
from relax.runtime.ray.actors import TrainerActor
from relax.runtime.ray.failures import explain
from relax.runtime.ray.placement import Placement, Placer
from relax.sample import Batch, TrainResult
from relax.stacks import report
from relax.stacks.culprit import holds_up_a_collective
from relax.stacks.snapshot import ENGINE, RANK, Snapshot
from relax.tasks import race

T = TypeVar("T")

PEAK = "peak_memory_gb.actor"
# When a rank dies, its peers fail at once, and Ray may need this long to report the death itself.
DEATH_NOTICE_SECONDS = 5
WATCH_SECONDS = 10


class RayTrainers:
    def __init__(self, settings: Settings, placer: Placer, placements: list[Placement]) -> None:
        self._settings, self.placements = settings, placements
        self._visible = {
            placement.node: [gpu for s in placements if s.node == placement.node for gpu in s.gpus]
            for placement in placements
        }
        variables = environment(settings) if settings.train_backend == "megatron" else {}
        self._ranks = [
            placer.start(TrainerActor, s, self._visible[s.node], variables, trainer=True) for s in placements
        ]
        self.pids: list[int] = []
        self.status: dict[str, Any] = {"step": None, "training": False}
        self.stragglers = Stragglers(settings.pipeline_model_parallel_size)
        self.both_fit = False
        """Whether the ranks stay on their GPUs beside colocated engines."""

    async def start(self, checkpoint: Path | None) -> None:
        seconds = self._settings.startup_timeout
        calls = [actor.introduce.remote(index, len(self._ranks)) for index, actor in enumerate(self._ranks)]
        introductions = await self._watched("start", asyncio.gather(*calls), seconds)
        self.pids = [pid for pid, _ in introductions]
        calls = []
        for index, (actor, placement) in enumerate(zip(self._ranks, self.placements, strict=True)):
            device = f"cuda:{self._visible[placement.node].index(placement.gpus[0])}" if placement.gpus else "cpu"
            rank = Rank(index, len(self._ranks), self.placements[0].ip, introductions[0][1], device)
            calls.append(actor.start.remote(rank, checkpoint))
        await self._watched("start", asyncio.gather(*calls), seconds)

    async def train(self, batch: Batch, step: int, kl_scale: float) -> TrainResult:
        self.status = {"step": step, "training": True}
        results, times = zip(*await self.call("train", ray.put(batch), step, kl_scale), strict=True)
        self.status["training"] = False
        results[0].metrics[PEAK] = max(result.metrics[PEAK] for result in results)
        results[0].metrics.update(self.stragglers.metrics(list(times)))
        return results[0]

    async def save(self, folder: Path) -> None:
        await self.call("save", folder)

    async def offload(self) -> None:
        self.both_fit = all(await self.call("offload"))

    async def assess(self, batch: Batch) -> dict[str, float]:
        return (await self.call("assess", ray.put(batch)))[0]

    def call(self, method: str, *arguments: Any) -> Awaitable[list[Any]]:
        """Calls a method of every rank. The calls are on their way, in order, when this returns."""
        calls = [getattr(rank, method).remote(*arguments) for rank in self._ranks]
        return self._watched(method.replace("_", " "), asyncio.gather(*calls))

    async def _watched(self, action: str, work: Awaitable[T], seconds: float | None = None) -> T:
        limit = "--startup-timeout" if seconds else "--stall-timeout"
        seconds = seconds or self._settings.stall_timeout
        roles, stuck = [RANK, *[ENGINE] * (action == "send weights")], list[Snapshot]()
        began = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                return await race(self._look_ahead(roles, stuck), work)
        except RayError as error:
            overdue, death = time.monotonic() - began >= self._collective_seconds, await self._death()
            if stuck and overdue and (death or "timed out" in str(error).lower()):
                opening = trainer_stalled(self._collective_seconds, action, "--distributed-timeout-minutes")
                sequel = f" Then {death}" if death else ""
                raise TrainerLost(f"{opening} {report.explain_stall(stuck)}{sequel}") from None
            if death:
                raise TrainerLost(death) from None
            raise RelaxError(f"the trainer failed to {action}: {explain(error)}") from None
        except TimeoutError:
            raise TrainerLost(
                f"{trainer_stalled(seconds, action, limit)} {await stalls.explain_stall(roles)}"
            ) from None

    @property
    def _collective_seconds(self) -> int:
        return 60 * self._settings.distributed_timeout_minutes

    async def _look_ahead(self, roles: list[str], stuck: list[Snapshot]) -> NoReturn:
        """Keeps `stuck` to the latest stacks, if a collective is held up in them. When that times out, gloo raises and
        NCCL ends the process, in the ranks that waited, and it is too late to look."""
        while True:
            await asyncio.sleep(self._collective_seconds / 2)
            found = [process for process in await stalls.watch(WATCH_SECONDS) if process.role in roles]
            stuck[:] = found if holds_up_a_collective(found) else []

    async def _death(self) -> str | None:
        pings = [asyncio.wait_for(rank.ping.remote(), DEATH_NOTICE_SECONDS) for rank in self._ranks]
        for index, outcome in enumerate(await asyncio.gather(*pings, return_exceptions=True)):
            if isinstance(outcome, RayActorError):
                return f"trainer rank {index} on {self.placements[index].ip} died: {explain(outcome)}"
        return None

    def close(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)
