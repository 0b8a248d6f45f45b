"""The actors of the judge and the reward model."""

import asyncio
import itertools
from typing import Any

import ray
from ray.exceptions import RayError

from relax.config.settings import Settings
from relax.errors import RelaxError
from relax.record import Recorder
from relax.runtime.ray.actors import RewardModelActor
from relax.runtime.ray.failures import explain
from relax.runtime.ray.placement import Placer
from relax.runtime.ray.stalls import explain_stall
from relax.stacks.snapshot import JUDGE, REWARD_MODEL
from relax.tasks import task_group

TITLES = {"genrm": JUDGE, "reward_model": REWARD_MODEL}


class RayRewardModels:
    """A replica that dies is not replaced: the run saves, stops with that cause, and can be resumed."""

    def __init__(self, settings: Settings, placer: Placer, recorder: Recorder) -> None:
        self._settings, self._placer, self._recorder = settings, placer, recorder
        self.actors: dict[str, list[Any]] = {served.role: [] for served in placer.layout.served}
        self._calls, self._started = itertools.count(), False
        self._stalls: dict[str, asyncio.Task[str]] = {}

    async def start(self) -> None:
        async with task_group() as group:
            for served in self._placer.layout.served:
                for replica in range(served.replicas):
                    group.create_task(self._start(served.role, served.gpus, replica))
        self._started = True

    async def _start(self, role: str, gpus: int, replica: int) -> None:
        placement = await self._placer.place_reward_model(role, gpus, replica)
        actor = self._placer.start(RewardModelActor, placement, list(placement.gpus), {}, trainer=False)
        self.actors[role].append(actor)
        starting = actor.start.remote(role, gpus, TITLES[role], replica)
        try:
            pid = await asyncio.wait_for(starting, self._settings.startup_timeout)
        except (RayError, TimeoutError) as error:
            reason = await self._reason(role, error, "it took too long (--startup-timeout).")
            raise RelaxError(f"the {TITLES[role]} failed to start: {reason}") from None
        self._recorder.log_event("grader_started", role=role, node=placement.ip, pid=pid, gpus=placement.gpus)

    async def call(self, role: str, items: list[Any], options: Any) -> list[Any]:
        """Splits the items over the replicas, starting at the next one in turn."""
        if not self._started:
            raise RelaxError(f"The {TITLES[role]} is still starting.")
        actors, first = self.actors[role], next(self._calls)
        size = max(1, -(-len(items) // len(actors)))
        shares = [items[start : start + size] for start in range(0, len(items), size)]
        calls = [actors[(first + n) % len(actors)].work.remote(share, options) for n, share in enumerate(shares)]
        seconds = 0.9 * self._settings.stall_timeout  # Ahead of the loop's own time-out, which would blame the engines.
        try:
            return [result for part in await asyncio.wait_for(asyncio.gather(*calls), seconds) for result in part]
        except (RayError, TimeoutError) as error:
            reason = await self._reason(role, error, f"no answer in {seconds:g} s (--stall-timeout).")
            raise RelaxError(f"the {TITLES[role]} is down: {reason}") from None

    async def _reason(self, role: str, error: Exception, too_late: str) -> str:
        """Many calls time out together, and share one look at the stacks."""
        if isinstance(error, RayError):
            return explain(error)
        if role not in self._stalls or self._stalls[role].done():
            self._stalls[role] = asyncio.create_task(explain_stall([TITLES[role]]))
        return f"{too_late} {await asyncio.shield(self._stalls[role])}"

    async def peak_memory_gb(self) -> dict[str, float]:
        try:
            return {
                role: max(await asyncio.gather(*(actor.peak_memory.remote() for actor in actors)))
                for role, actors in self.actors.items()
            }
        except RayError:  # The next call reports the death.
            return {}

    def close(self) -> None:
        for actor in itertools.chain(*self.actors.values()):
            ray.kill(actor)
