"""The other nodes of an engine that spans several.

The actor on its first node starts and owns an actor on each of the others, so Ray ends them with it, however it ends.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from relax.backends.models import load_config
from relax.config.settings import Settings
from relax.errors import RelaxError
from relax.jobs.stacks import key_on_ray
from relax.process import prepare_process
from relax.runtime.ray.failures import explain
from relax.stacks.listener import Listener
from relax.stacks.snapshot import ENGINE, FOLLOWER_OF
from relax.tasks import in_background

T = TypeVar("T")

ActorOptions = dict[str, Any]
# One server's death brings down the others, and either may be noticed first.
DEATH_NOTICE_SECONDS = 5


class FollowerActor:
    def serve(self, role: str, index: int, settings: Settings, num_gpus: int, updated: bool) -> None:
        """Ends only by raising, when its server has died."""
        prepare_process()
        Listener(key_on_ray(), FOLLOWER_OF + role, index)
        from relax.backends.sglang.connect import Owned

        config = load_config(settings.hf_checkpoint, settings.trust_remote_code)
        Owned(settings, config, num_gpus, updated).server.watch()


class Followers:
    """For an engine on one node there are none, and work passes straight through."""

    def __init__(self, nodes: Sequence[tuple[str, ActorOptions]]) -> None:
        self._nodes = nodes
        self.leader = ENGINE, 0
        """The role and the index under which their servers' stacks are shown."""
        self._actors: list[Any] = []
        self._deaths: list[str] = []
        self._watches: list[asyncio.Task[None]] = []

    async def start(self, make: Callable[[], T], settings: Settings, num_gpus: int, *, updated: bool) -> T:
        """`make` starts this node's server, and waits until the whole engine is ready."""
        if not self._nodes:
            return make()
        for rank, (ip, options) in enumerate(self._nodes, 1):
            self._actors.append(ray.remote(FollowerActor).options(**options).remote())
            serving = self._actors[-1].serve.remote(*self.leader, settings, num_gpus, updated)
            self._watches.append(asyncio.create_task(self._watch(f"node rank {rank} on {ip}", serving)))
        return await self.while_alive(in_background(make))

    async def _watch(self, name: str, serving: Awaitable[None]) -> None:
        try:
            await serving
        except RayError as error:
            self._deaths.append(f"it lost its {name}: {explain(error)}")

    async def while_alive(self, work: Awaitable[T]) -> T:
        """Fails if a follower is dead or dies, since the first node's server might wait for it without end."""
        if not self._watches:
            return await work
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, *self._watches], return_when=asyncio.FIRST_COMPLETED)
            if self._deaths or task.exception():
                await asyncio.sleep(DEATH_NOTICE_SECONDS)
            if not self._deaths:
                return task.result()
            own = task.exception() if task.done() else None
            raise RelaxError("\nAnd ".join(self._deaths) + (f"\nOn node rank 0: {own}" if own else ""))
        finally:
            task.cancel()
