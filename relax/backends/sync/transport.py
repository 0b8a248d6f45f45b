"""What all transports share. A bucket is tensors laid end to end in one buffer of bytes."""

import abc
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

Weights = Iterator[tuple[str, torch.Tensor]]

DEADLINE_SECONDS = 300.0
"""The deadline for one bucket. It is generous because the first one also waits for NCCL to connect every GPU."""


class Entry(NamedTuple):
    """Where one tensor lies in its bucket, in bytes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start : self.end].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class WeightBucket(abc.ABC):
    """Tells one engine how to get one bucket. It is small, and holds no weights itself."""

    entries: tuple[Entry, ...]

    @property
    def nbytes(self) -> int:
        return self.entries[-1].end

    def tensors(self, device: str | torch.device, rank: int = 0) -> Weights:
        """The bucket's tensors, valid until the next bucket. Each `rank` of the engine must exhaust this, once."""
        device = torch.device(device)
        buffer = self.fetch(device, rank)[: self.nbytes].to(device)
        for entry in self.entries:
            yield entry.name, entry.within(buffer)
        if device.type == "cuda":
            # The caller's copies are only queued so far, and the sender is about to overwrite their source.
            torch.cuda.synchronize(device)

    @abc.abstractmethod
    def fetch(self, device: torch.device, rank: int) -> torch.Tensor:
        """The bucket's bytes, wherever they arrive."""


class Transport(abc.ABC):
    """The sending end of one transport, to the engines that it serves.

    It has two buffers, called slots, so that one is filled while the engines read the other.
    """

    description: str
    device = torch.device("cpu")

    def __init__(self) -> None:
        self.buffers: dict[int, torch.Tensor] = {}

    def reserve(self, slot: int, nbytes: int) -> None:
        if slot not in self.buffers or len(self.buffers[slot]) < nbytes:
            self.buffers.pop(slot, None)
            self.buffers[slot] = self.allocate(slot, nbytes)

    def allocate(self, slot: int, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    @abc.abstractmethod
    def dispatch(self, slot: int, entries: tuple[Entry, ...]) -> list[WeightBucket]:
        """Starts sending a filled buffer, and returns a bucket for each engine. It never waits for an engine."""

    def settle(self) -> None:  # noqa: B027
        """Called once the engines have loaded the last bucket."""

    def rest(self) -> None:
        """Called between syncs. Keeps host buffers, which are slow to allocate, and frees GPU ones for training."""
        if self.device.type == "cuda":
            self.buffers.clear()

    def close(self) -> None:
        self.buffers.clear()
