"""One copy of the weights for a trainer and engines that take turns on one GPU, or on one host's CPU.

The trainer's parameters move into shared memory once, and the engines compute on them in place. A sync then copies
nothing. It is safe only because no engine runs while the trainer does.
"""

import ctypes
import uuid
from dataclasses import dataclass

import torch

from relax.backends.sync.receiver import Receiver, gpu_uuid, this_host
from relax.backends.sync.sender import Deliver
from relax.backends.sync.shared import GpuTransport, MemoryTransport, has_cuda_ipc
from relax.backends.sync.transport import Entry, WeightBucket, Weights
from relax.config.settings import Settings

# This is torch's own alignment of tensors. The rounding of a matrix product can depend on it.
ALIGNMENT = 64

_mapped: dict[str, torch.Tensor] = {}


@dataclass(frozen=True)
class SharedWeights(WeightBucket):
    """Its tensors are the trainer's own, and stay valid: an engine keeps them instead of copying them."""

    bucket: WeightBucket
    identity: str

    def fetch(self, device: torch.device, rank: int) -> torch.Tensor:
        if self.identity not in _mapped:  # A CUDA handle may be opened only once.
            _mapped.clear()
            _mapped[self.identity] = self.bucket.fetch(device, rank)
        return _mapped[self.identity]


def can_share(settings: Settings, device: str) -> bool:
    """Whether an engine on the trainer's device may compute on the parameters of a trainer that has one rank."""
    # On one GPU, the two take turns at any staleness.
    in_turn = settings.max_staleness == 0 if device == "cpu" else settings.in_process or has_cuda_ipc()
    both_torch = settings.train_backend == settings.rollout_backend == "torch"
    return in_turn and both_torch and settings.weight_sync == "auto" and not settings.lora_rank


def is_beside(receiver: Receiver, device: str) -> bool:
    gpus = () if device == "cpu" else (gpu_uuid(torch.device(device)),)
    return receiver.host == this_host() and receiver.gpus == gpus


def return_freed_memory() -> None:
    """Actors tell glibc to keep freed memory, and torch keeps a GPU's. This releases the old copy of the weights."""
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class ZeroCopySender:
    """Takes the place of a `Sender`. The weights that it is given must be the parameters themselves.

    It lasts as long as the trainer, since GPU memory that a dead engine had mapped could never be freed.
    """

    def __init__(self, receiver: Receiver, device: str) -> None:
        self._identity, self._engines, self._buckets = uuid.uuid4().hex, 1, list[WeightBucket]()
        self._transport = (
            MemoryTransport([receiver]) if device == "cpu" else GpuTransport([receiver], torch.device(device))
        )
        self._entries: tuple[Entry, ...] = ()

    def serve(self, engines: int) -> None:
        """Called when the engines have changed."""
        self._engines, self._buckets = engines, []

    def send(self, weights: Weights, deliver: Deliver) -> None:
        self._entries = self._entries or self._move_to_shared_memory(weights)
        if self._transport.device.type == "cuda":  # The optimizer's writes may still be queued.
            torch.cuda.synchronize(self._transport.device)
        self._buckets = self._buckets or [
            SharedWeights(self._entries, self._transport.dispatch(0, self._entries)[0], self._identity)
            for _ in range(self._engines)
        ]
        deliver(self._buckets)()

    def _move_to_shared_memory(self, weights: Weights) -> tuple[Entry, ...]:
        # With the matrices first, those that the Triton kernels multiply as one still lie end to end.
        parameters, entries = dict(sorted(weights, key=lambda named: named[1].dim() == 1)), list[Entry]()
        for name, parameter in parameters.items():
            start = -(-entries[-1].end // ALIGNMENT) * ALIGNMENT if entries else 0
            entries.append(Entry(name, parameter.dtype, tuple(parameter.shape), start))
        self._transport.reserve(0, entries[-1].end)
        for entry, parameter in zip(entries, parameters.values(), strict=True):
            parameter.data = entry.within(self._transport.buffers[0]).copy_(parameter.data)
        return_freed_memory()
        return tuple(entries)
