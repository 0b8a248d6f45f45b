"""One copy of the weights for a trainer and engines that take turns on one host's CPU.

The trainer's parameters move into shared memory once, and the engines compute on them in place. A sync then copies
nothing. It is safe only because, without staleness, no engine runs while the trainer does.
"""

import ctypes
from dataclasses import dataclass

from relax.backends.sync.receiver import Receiver
from relax.backends.sync.sender import Deliver
from relax.backends.sync.shared import MemoryBucket, MemoryTransport
from relax.backends.sync.transport import Entry, Weights
from relax.config.settings import Settings

# This is torch's own alignment of tensors. The rounding of a matrix product can depend on it.
ALIGNMENT = 64


@dataclass(frozen=True)
class SharedWeights(MemoryBucket):
    """Its tensors are the trainer's own, and stay valid: an engine keeps them instead of copying them."""


def can_share(settings: Settings, device: str) -> bool:
    """Whether an engine on the trainer's host may compute on the parameters of a trainer that has one rank."""
    in_turn = settings.max_staleness == 0 and settings.weight_sync == "auto"
    both_torch = settings.train_backend == settings.rollout_backend == "torch"
    return in_turn and both_torch and device == "cpu" and not settings.lora_rank


def return_freed_memory() -> None:
    """Actors tell glibc to keep freed memory. This releases it, including their old copy of the weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class ZeroCopySender:
    """Takes the place of a `Sender`. The weights that it is given must be the parameters themselves."""

    def __init__(self, receivers: list[Receiver]) -> None:
        self._transport = MemoryTransport(receivers)
        self._shared: list[SharedWeights] = []

    def send(self, weights: Weights, deliver: Deliver) -> None:
        self._shared = self._shared or self._move_to_shared_memory(weights)
        deliver(list(self._shared))()

    def _move_to_shared_memory(self, weights: Weights) -> list[SharedWeights]:
        parameters, entries = dict(weights), list[Entry]()
        for name, parameter in parameters.items():
            start = -(-entries[-1].end // ALIGNMENT) * ALIGNMENT if entries else 0
            entries.append(Entry(name, parameter.dtype, tuple(parameter.shape), start))
        self._transport.reserve(0, entries[-1].end)
        for entry, parameter in zip(entries, parameters.values(), strict=True):
            parameter.data = entry.within(self._transport.buffers[0]).copy_(parameter.data)
        return_freed_memory()
        return [SharedWeights(**vars(bucket)) for bucket in self._transport.dispatch(0, tuple(entries))]

    def close(self) -> None:
        self._transport.close()
