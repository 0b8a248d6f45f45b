"""Engines on the trainer's host read its buffers in place: host memory, or a GPU's by CUDA IPC."""

import contextlib
import mmap
import os
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing import reductions

from relax.backends.sync.receiver import Receiver, gpu_uuid
from relax.backends.sync.transport import Entry, Transport, WeightBucket

# The mappings, by slot. An engine keeps them, because faulting the pages in again costs more than copying them.
_mapped: dict[int, tuple[str, torch.Tensor]] = {}

_DEVICE_ARGUMENT = 6  # Of rebuild_cuda_tensor.


@dataclass(frozen=True)
class MemoryBucket(WeightBucket):
    slot: int
    path: str
    identity: str
    """Tells buffers apart, since a path under /proc is used again."""

    def fetch(self, device: torch.device, rank: int) -> torch.Tensor:
        if self.slot not in _mapped or _mapped[self.slot][0] != self.identity:
            _mapped[self.slot] = self.identity, _map(self.path)
        return _mapped[self.slot][1]


class MemoryTransport(Transport):
    description = "shared memory"

    def __init__(self, receivers: list[Receiver]) -> None:
        super().__init__()
        self._engines = len(receivers)
        self._files = [contextlib.ExitStack(), contextlib.ExitStack()]
        self._names: dict[int, tuple[str, str]] = {}

    def allocate(self, slot: int, nbytes: int) -> torch.Tensor:
        self._files[slot].close()
        path = self._files[slot].enter_context(_memory_file() if hasattr(os, "memfd_create") else _watched_file())
        os.truncate(path, nbytes)
        self._names[slot] = path, uuid.uuid4().hex
        return _map(path)

    def dispatch(self, slot: int, entries: tuple[Entry, ...]) -> list[WeightBucket]:
        return [MemoryBucket(entries, slot, *self._names[slot])] * self._engines

    def close(self) -> None:
        super().close()
        for file in self._files:
            file.close()


def _map(path: str) -> torch.Tensor:
    with Path(path).open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


@contextlib.contextmanager
def _memory_file() -> Iterator[str]:
    """Linux: memory in no file system, so that nothing can be left behind and the size of /dev/shm is no limit."""
    descriptor = os.memfd_create("relax-weights")
    try:
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _watched_file() -> Iterator[str]:
    """Without memfd: a temporary file, which a shell removes when its pipe closes, however this process ends."""
    descriptor, path = tempfile.mkstemp(prefix="relax-weights-")
    os.close(descriptor)
    command = ["/bin/sh", "-c", 'read -r _; rm -f -- "$0"', path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield path


def has_cuda_ipc() -> bool:
    """Sharing expandable segments takes the right to trace the other process, which containers seldom grant."""
    allocator = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    return "expandable_segments:True" not in allocator


@dataclass(frozen=True)
class GpuBucket(WeightBucket):
    gpu: str
    handles: tuple[tuple[Any, ...], ...]
    """One handle per rank, since torch counts all the readers of a handle as one."""

    def fetch(self, device: torch.device, rank: int) -> torch.Tensor:
        arguments = list(self.handles[rank])
        arguments[_DEVICE_ARGUMENT] = [gpu_uuid(index) for index in range(torch.cuda.device_count())].index(self.gpu)
        return reductions.rebuild_cuda_tensor(*arguments)


class GpuTransport(Transport):
    """Sends by CUDA IPC to an engine that shares the sender's GPU, since NCCL refuses two ranks on one GPU."""

    description = "device memory"

    def __init__(self, receivers: list[Receiver], device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._receivers = receivers

    def dispatch(self, slot: int, entries: tuple[Entry, ...]) -> list[WeightBucket]:
        buffer, gpu = self.buffers[slot], gpu_uuid(self.device)
        return [
            GpuBucket(entries, gpu, tuple(reductions.reduce_tensor(buffer)[1] for _ in range(receiver.ranks)))
            for receiver in self._receivers
        ]

    def rest(self) -> None:
        super().rest()
        torch.cuda.ipc_collect()
