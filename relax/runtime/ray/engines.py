"""Keeps the engines alive, in the wanted number, and on the trainer's current weights."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError

from relax.config.settings import Settings
from relax.errors import IncompleteWeights, RelaxError
from relax.record import Recorder
from relax.runtime.ray import router, stalls
from relax.runtime.ray.actors import EngineActor
from relax.runtime.ray.failures import explain
from relax.runtime.ray.placement import Placer
from relax.runtime.ray.registry import Member, Registry
from relax.runtime.ray.serving import ServeApp
from relax.runtime.ray.trainers import RayTrainers
from relax.runtime.scaling import forget_request, requested_engines
from relax.stacks.snapshot import CONTROLLER, ENGINE, JUDGE, REWARD_MODEL
from relax.tasks import best_effort, cancel, race

logger = logging.getLogger(__name__)

TICK_SECONDS = 1.0
HEALTH_SECONDS = 5.0
STUCK = re.compile(r"has taken over|it timed out")


class RayEngines:
    """Each slot has a task that starts an engine, watches it, and starts another when it fails."""

    def __init__(
        self, settings: Settings, placer: Placer, app: ServeApp, trainers: RayTrainers, recorder: Recorder, version: int
    ) -> None:
        self._settings, self._placer, self._app, self._trainers = settings, placer, app, trainers
        self._recorder, self._version = recorder, version
        self._wanted = placer.layout.engines
        self._slots: dict[int, asyncio.Task[None]] = {}
        self._registry, self._serials = Registry(), itertools.count()
        self.generate = partial(router.generate, app.call, self._registry, trainers.stragglers)
        self._newcomers: list[Member] = []
        self.peak_memory_gb: float | None = None
        self._failures: Counter[int] = Counter()
        self.weights_lock = asyncio.Lock()
        """Held while the trainer's weights change, and while they are sent to an engine that joins."""
        self.started = asyncio.Event()

    async def supervise(self) -> NoReturn:
        """Runs until it is cancelled. Raises if an engine cannot be started or keeps failing."""
        if not self._wanted:  # The algorithm has no rollouts.
            self.started.set()
            await asyncio.Event().wait()
        try:
            while True:
                self._follow_request()
                for slot in range(self._wanted):
                    if slot not in self._slots:
                        self._slots[slot] = asyncio.create_task(self._run_slot(slot))
                await asyncio.wait(self._slots.values(), timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                for slot in [slot for slot, task in self._slots.items() if task.done()]:
                    self._slots.pop(slot).result()
                await self._drain()
        finally:
            await cancel(*self._slots.values())

    def _follow_request(self) -> None:
        run_dir, layout = self._recorder.run_dir, self._placer.layout
        count = requested_engines(run_dir)
        if count is None or count == self._wanted:
            return
        try:
            if count > layout.engines and (layout.colocate or self._settings.sglang_urls):
                raise RelaxError(
                    f"colocated or attached engines cannot be more than the {layout.engines} at the start."
                )
            self._placer.check_capacity(replace(layout, engines=count))
        except RelaxError as refusal:
            logger.warning("warning: keeping %d engines: %s", self._wanted, refusal)
            self._recorder.log_event("scale_refused", count=count, reason=str(refusal))
            forget_request(run_dir)
            return
        logger.info("Going from %d to %d engines.", self._wanted, count)
        self._wanted = count

    async def _drain(self) -> None:
        """Ends the engines beyond the wanted number, once they are idle."""
        for member in self._registry.members.values():
            member.draining = member.slot >= self._wanted
        if draining := [member for member in self._registry.members.values() if member.draining]:
            loads = await self._loads()
            for member in draining:
                if not loads.get(member.name):
                    member.gone.set()

    async def _loads(self) -> dict[str, int]:
        """A router that is down, or not yet up, has no open requests."""
        with contextlib.suppress(RayError):
            return await self._app.call("loads") if self._app.url else {}
        return {}

    async def describe(self) -> list[dict[str, Any]]:
        loads, members = await self._loads(), sorted(self._registry.members.values(), key=lambda member: member.slot)
        return [{"name": m.name, "load": loads.get(m.name, 0), "draining": m.draining} for m in members if not m.fault]

    async def _run_slot(self, slot: int) -> None:
        while slot < self._wanted:
            first = not self.started.is_set()
            async with self._actor_in(slot) as member:
                # A colocated engine can only load while the trainer is off the GPUs.
                async with (
                    self.weights_lock if self._placer.layout.colocate and not first else contextlib.nullcontext()
                ):
                    await self._load(member)
                if first and member.fault:
                    raise RelaxError(f"engine {slot} failed to start: {member.fault}")
                if not member.fault:
                    await self._admit(member)
                    await self._watch(member)
            self._recorder.log_event(
                "engine_lost" if member.fault else "engine_removed", slot=slot, reason=member.fault
            )
            if member.fault:
                self._failures[slot] += 1
                if self._failures[slot] > self._settings.max_engine_replacements:
                    raise RelaxError(f"engine {slot} failed {self._failures[slot]} times in one step: {member.fault}")
                logger.warning("warning: replacing engine %d on %s: %s", slot, member.placement.ip, member.fault)

    @contextlib.asynccontextmanager
    async def _actor_in(self, slot: int) -> AsyncIterator[Member]:
        placement = await self._placer.place_engine(slot)
        actor = self._placer.start(EngineActor, placement, list(placement.gpus), {}, trainer=False)
        member = Member(f"engine-{slot}.{next(self._serials)}", slot, placement, actor)
        try:
            yield member
        finally:
            self._registry.members.pop(member.name, None)
            if member.receiver and not member.fault:
                await best_effort(actor.close.remote(), 10)
            ray.kill(actor)
            if not self._placer.layout.colocate:
                self._placer.release(placement.group)

    async def _call(self, member: Member, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """If the call fails, this marks the engine as failed and returns None. Its slot then replaces it."""
        seconds = seconds or self._settings.stall_timeout
        try:
            async with asyncio.timeout(seconds):
                answer = await race(member.gone.wait(), getattr(member.actor, method).remote(*arguments))
            return None if member.gone.is_set() else answer
        except RayError as error:
            if isinstance(cause := getattr(error, "cause", None), IncompleteWeights):
                member.fail(str(cause))
                raise cause from None
            # An engine that lives reports for itself that its model or its server is stuck.
            stuck = method == "health" and isinstance(error, RayTaskError) and STUCK.search(explain(error))
            member.fail(f"it stalled: {explain(error)}. {await self._locate(member)}" if stuck else explain(error))
        except TimeoutError:
            member.fail(f"it stalled: no answer to `{method}` in {seconds:g} s. {await self._locate(member)}")

    async def _locate(self, member: Member) -> str:
        nodes = [each.node for each in (member.placement, *member.placement.followers)]
        return await stalls.explain_stall([ENGINE], only=(f"{ENGINE} {member.slot}", nodes))

    async def _load(self, member: Member) -> None:
        urls, seconds = self._settings.sglang_urls, self._settings.startup_timeout
        member.pid = await self._call(member, "introduce", member.slot, seconds=seconds)
        url = urls[member.slot] if urls else None
        member.receiver = await self._call(member, "start", self._placer.layout.gpus_per_engine, url, seconds=seconds)

    async def _admit(self, member: Member) -> None:
        """Gives an engine the current weights before it gets any request. Those that wait together share one sync."""
        self._newcomers.append(member)
        async with self.weights_lock:
            members, self._newcomers = self._newcomers, []
            if self._placer.layout.ranks:
                await self._send_weights(members)  # At version 0 too, so that a blocked transport fails at the start.
            for joined in (m for m in members if not m.fault):
                self._registry.members[joined.name] = joined
                node, gpus = joined.placement.ip, joined.placement.gpus
                others = [follower.ip for follower in joined.placement.followers]
                self._recorder.log_event(
                    "engine_started", slot=joined.slot, node=node, pid=joined.pid, gpus=gpus, other_nodes=others
                )
        if len(self._registry.members) >= self._wanted:
            self.started.set()

    async def _watch(self, member: Member) -> None:
        while not member.gone.is_set():
            await self._call(member, "health", seconds=self._settings.engine_timeout)
            await best_effort(member.gone.wait(), min(HEALTH_SECONDS, self._settings.engine_timeout))

    async def _each(self, members: list[Member], method: str, *arguments: Any) -> list[Member]:
        """Calls the method on each engine, and returns the engines that have not failed or left."""
        await asyncio.gather(*(self._call(member, method, *arguments) for member in members))
        return [member for member in members if not member.gone.is_set()]

    async def _send_weights(self, members: list[Member]) -> None:
        while members := await self._each(members, "pause"):
            targets = {member.name: (member.actor, member.receiver) for member in members}
            problem = (await self._trainers.call("send_weights", targets, self._recorder.run_dir / ".sync"))[0]
            if not problem:
                peaks = await asyncio.gather(*(self._call(m, "finish_update", self._version) for m in members))
                self.peak_memory_gb = max(filter(None, [self.peak_memory_gb, *peaks]), default=None)
                return
            if len(await self._each(members, "health")) == len(members):
                raise RelaxError(f"the weights could not be sent to the engines: {problem}")

    async def prepare_for_training(self) -> None:
        await self.weights_lock.acquire()
        if self._placer.layout.colocate or self._settings.mask_offpolicy_in_partial_rollout:
            paused = await self._each(list(self._registry.members.values()), "pause")
        if self._placer.layout.colocate:
            await self._each(paused, "offload", self._trainers.both_fit)
            await self._trainers.call("onload")

    async def update_weights(self, version: int) -> None:
        members = list(self._registry.members.values())
        if self._placer.layout.colocate:
            await self._trainers.offload()
            await self._each(members, "onload")
        self._version = version
        await self._send_weights(members)
        self._failures.clear()
        self.weights_lock.release()  # After a failure it stays held, since the attempt is over.

    async def explain_stall(self) -> str:
        return await stalls.explain_stall([CONTROLLER, ENGINE, JUDGE, REWARD_MODEL])
