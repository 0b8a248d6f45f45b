"""Keeps the engines alive, in the wanted number, and on the trainer's current weights."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError

from relax.config.settings import Settings
from relax.errors import IncompleteWeights, RelaxError
from relax.record import Recorder
from relax.runtime.actors import EngineActor
from relax.runtime.failures import explain
from relax.runtime.placement import Placer, Seat, dump_stacks
from relax.runtime.router import Roster
from relax.runtime.scaling import forget_request, requested_engines
from relax.runtime.serving import Fronts
from relax.runtime.trainers import Trainers
from relax.tasks import all_of, briefly, cancel

logger = logging.getLogger(__name__)

TICK_SECONDS = 1.0
HEALTH_SECONDS = 5.0


@dataclass(eq=False)
class _Member:
    name: str
    slot: int
    seat: Seat
    actor: Any
    pid: int = 0
    receiver: bytes | None = None
    fault: str | None = None
    gone: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it has failed, or has been drained."""

    def fail(self, fault: str) -> None:
        self.fault = self.fault or fault
        self.gone.set()


class Engines:
    """Each slot has a task that starts an engine, watches it, and starts another when it fails."""

    def __init__(
        self, settings: Settings, placer: Placer, fronts: Fronts, trainers: Trainers, recorder: Recorder, version: int
    ) -> None:
        self._settings, self._placer, self._fronts, self._trainers = settings, placer, fronts, trainers
        self._recorder, self._version = recorder, version
        self._wanted = placer.layout.engines
        self._slots: dict[int, asyncio.Task[None]] = {}
        self._serving: dict[str, _Member] = {}
        self._newcomers: list[_Member] = []
        self._peak_memory: float | None = None
        self._failures: Counter[int] = Counter()
        self._roster = Roster(next(fronts.serials), {})
        self.weights_steady = asyncio.Lock()
        """Held by whoever needs the trainer's weights to stay, or to stop being, those of the published version."""
        self.started = asyncio.Event()

    async def supervise(self) -> NoReturn:
        """Runs for as long as the run does. Raises when an engine cannot be had."""
        if not self._wanted:  # The algorithm has no rollouts.
            self.started.set()
            await asyncio.Event().wait()
        try:
            while True:
                self._follow_request()
                for slot in range(self._wanted):
                    if slot not in self._slots:
                        self._slots[slot] = asyncio.create_task(self._keep(slot))
                await asyncio.wait(self._slots.values(), timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                for slot in [slot for slot, task in self._slots.items() if task.done()]:
                    self._slots.pop(slot).result()
                if self._fronts.ready.is_set():
                    await self._exchange()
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

    async def _exchange(self) -> None:
        """Brings the router's roster up to date, and acts on what it has seen."""
        draining = frozenset(name for name, member in self._serving.items() if member.slot >= self._wanted)
        news = None
        if (self._serving.keys(), draining) != (self._roster.engines.keys(), self._roster.draining):
            members = sorted(self._serving.values(), key=lambda member: member.slot)
            news = self._roster = Roster(next(self._fronts.serials), {m.name: m.actor for m in members}, draining)
        edition, seen = await self._fronts.call("rollout", "exchange", news)
        if edition < self._roster.edition:  # Serve has restarted it.
            _, seen = await self._fronts.call("rollout", "exchange", self._roster)
        for name, (load, fault) in seen.items():
            if name in self._serving and fault:
                self._serving[name].fail(fault)
            elif name in self._serving and name in draining and not load:
                self._serving[name].gone.set()

    async def _keep(self, slot: int) -> None:
        while slot < self._wanted:
            first = not self.started.is_set()
            async with self._seated(slot) as member:
                # A colocated engine can only load while the trainer is off the GPUs.
                async with (
                    self.weights_steady if self._placer.layout.colocate and not first else contextlib.nullcontext()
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
                logger.warning("warning: replacing engine %d on %s: %s", slot, member.seat.ip, member.fault)

    @contextlib.asynccontextmanager
    async def _seated(self, slot: int) -> AsyncIterator[_Member]:
        seat = await self._placer.engine_seat(slot)
        actor = self._placer.start(EngineActor, seat, list(seat.gpus), {}, trainer=False)
        member = _Member(f"engine-{slot}.{next(self._fronts.serials)}", slot, seat, actor)
        try:
            yield member
        finally:
            self._serving.pop(member.name, None)
            if member.receiver and not member.fault:
                await briefly(actor.close.remote(), 10)
            ray.kill(actor)
            if not self._placer.layout.colocate:
                self._placer.release(seat.group)

    async def _call(self, member: _Member, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """An engine's failure is never the caller's: it marks the engine, whose slot then replaces it."""
        seconds = seconds or self._settings.stall_timeout
        call = asyncio.ensure_future(getattr(member.actor, method).remote(*arguments))
        gone = asyncio.ensure_future(member.gone.wait())
        try:
            await asyncio.wait([call, gone], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if call.done():
                return call.result()
            if not gone.done():
                await self.dump_stacks([member])
                member.fail(f"it stalled: no answer to `{method}` in {seconds:g} s")
        except RayError as error:
            if isinstance(cause := getattr(error, "cause", None), IncompleteWeights):
                member.fail(str(cause))
                raise cause from None
            member.fail(explain(error))
        finally:
            await cancel(call, gone)

    async def _load(self, member: _Member) -> None:
        urls, seconds = self._settings.sglang_urls, self._settings.startup_timeout
        member.pid = await self._call(member, "introduce", seconds=seconds)
        url = urls[member.slot] if urls else None
        member.receiver = await self._call(member, "start", len(member.seat.gpus), url, seconds=seconds)

    async def _admit(self, member: _Member) -> None:
        """Gives an engine the current weights before it gets any request. Those that wait together share one sync."""
        self._newcomers.append(member)
        async with self.weights_steady:
            members, self._newcomers = self._newcomers, []
            await self._send_weights(members)  # At version 0 too, so that a blocked transport fails at the start.
            for joined in (m for m in members if not m.fault):
                self._serving[joined.name] = joined
                self._recorder.log_event(
                    "engine_started", slot=joined.slot, node=joined.seat.ip, pid=joined.pid, gpus=joined.seat.gpus
                )
        await self._exchange()
        if len(self._serving) >= self._wanted:
            self.started.set()

    async def _watch(self, member: _Member) -> None:
        while not member.gone.is_set():
            await self._call(member, "health", seconds=self._settings.engine_timeout)
            await briefly(member.gone.wait(), min(HEALTH_SECONDS, self._settings.engine_timeout))

    async def _each(self, members: list[_Member], method: str, *arguments: Any) -> list[_Member]:
        """Returns those that are still there."""
        await all_of(*(self._call(member, method, *arguments) for member in members))
        return [member for member in members if not member.gone.is_set()]

    async def _send_weights(self, members: list[_Member]) -> None:
        while members := await self._each(members, "pause"):
            targets = {member.name: (member.actor, member.receiver) for member in members}
            problem = (await self._trainers.call("send_weights", targets, self._recorder.run_dir / ".sync"))[0]
            if not problem:
                peaks = await all_of(*(self._call(member, "finish_update", self._version) for member in members))
                self._peak_memory = max(filter(None, [self._peak_memory, *peaks]), default=None)
                return
            if len(await self._each(members, "health")) == len(members):
                raise RelaxError(f"the weights could not be sent to the engines: {problem}")

    @contextlib.asynccontextmanager
    async def publishing(self, version: int, times: dict[str, float]) -> AsyncIterator[None]:
        """Train inside this. Afterwards every engine that serves holds the new weights, as `version`."""
        async with self.weights_steady:
            members, colocate = list(self._serving.values()), self._placer.layout.colocate
            entered = time.perf_counter()
            if colocate:
                await self._each(await self._each(members, "pause"), "offload")
                await self._trainers.call("onload")
            began = time.perf_counter()
            yield
            times["optimization_time_s"] = time.perf_counter() - began
            if colocate:
                await self._trainers.call("offload")
                await self._each(members, "onload")
            self._version = version
            await self._send_weights(members)
            self._failures.clear()
            times.update({"peak_memory_gb.rollout": self._peak_memory} if self._peak_memory else {})
            times["sync_time_s"] = time.perf_counter() - entered - times["optimization_time_s"]

    async def dump_stacks(self, members: list[_Member] | None = None) -> None:
        await all_of(*(dump_stacks(m.seat, m.pid) for m in members or list(self._serving.values()) if m.pid))
