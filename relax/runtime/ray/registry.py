"""The engines that hold the current weights. The controller keeps this list, and nothing else does."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import ray

from relax.runtime.ray.placement import Placement


@dataclass(eq=False)
class Member:
    """One engine actor."""

    name: str
    slot: int
    placement: Placement
    actor: Any
    pid: int = 0
    receiver: bytes | None = None
    fault: str | None = None
    draining: bool = False
    """It finishes its requests, and gets no new ones."""
    gone: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it has failed, or has been drained."""

    def fail(self, fault: str) -> None:
        self.fault = self.fault or fault
        self.gone.set()


class Registry:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self._listed: list[Member] = []
        self._handles: Any = None

    async def handles(self) -> Any:
        """An object reference to the actors that take requests, by name. Waits until there is one."""
        while not (ready := [member for member in self.members.values() if not (member.draining or member.fault)]):
            await asyncio.sleep(0.1)
        if ready != self._listed:
            self._listed = ready
            self._handles = ray.put({member.name: member.actor for member in sorted(ready, key=lambda m: m.slot)})
        return self._handles
