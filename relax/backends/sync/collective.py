"""A broadcast over gloo or NCCL, in a process group that is separate from torch.distributed's default one."""

import contextlib
import os
import socket
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate
from typing import Any, Literal

import torch
import torch.distributed as dist

from relax.backends.sync.receiver import Receiver
from relax.backends.sync.transport import DEADLINE_SECONDS, Entry, Transport, WeightBucket
from relax.errors import RelaxError
from relax.tasks import start_thread

Backend = Literal["gloo", "nccl"]


@dataclass(frozen=True)
class Rendezvous:
    """How to join a group, whose rank 0 is the sender."""

    name: str
    address: str
    port: int
    world_size: int
    backend: Backend


class Member:
    """One process's membership of a group. The constructor waits for the other members."""

    def __init__(self, rendezvous: Rendezvous, rank: int) -> None:
        self.rendezvous = rendezvous
        self._timeout = timedelta(seconds=DEADLINE_SECONDS)
        client = dist.TCPStore(rendezvous.address, rendezvous.port, timeout=self._timeout, wait_for_workers=False)
        # The keys are those that SGLang's own init_weights_update_group uses, so that an attached server can join.
        store: dist.Store = client
        for prefix in (rendezvous.name, f"{rendezvous.name}/", "cuda/" if rendezvous.backend == "nccl" else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        self._group: Any
        options: Any
        if rendezvous.backend == "nccl":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            with _surviving_dead_peers():
                self._group = dist.ProcessGroupNCCL(store, rank, rendezvous.world_size, options)
        else:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._timeout = self._timeout
            # Left to itself, gloo listens on whatever the host's name resolves to.
            options._devices = [gloo.create_device(hostname=_address_facing(rendezvous))]
            self._group = gloo(store, rank, rendezvous.world_size, options)

    def broadcast(self, buffer: torch.Tensor) -> None:
        """Returns when the bytes have left or arrived."""
        with torch.cuda.device(buffer.device) if buffer.is_cuda else contextlib.nullcontext():
            self._group.broadcast([buffer]).wait(self._timeout)
            if buffer.is_cuda:
                torch.cuda.current_stream().synchronize()

    def leave(self) -> None:
        if self.rendezvous.backend == "nccl":
            self._group.abort()  # Unlike a shutdown, this waits for no peer.


@contextlib.contextmanager
def _surviving_dead_peers() -> Iterator[None]:
    """Sets a variable that a new group reads. 2 makes a lost peer raise an exception, instead of ending the process."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before, os.environ[name] = os.environ.get(name), "2"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _address_facing(rendezvous: Rendezvous) -> str:
    with socket.socket(_family(rendezvous.address), socket.SOCK_DGRAM) as probe:
        probe.connect((rendezvous.address, rendezvous.port))  # This only looks up the route.
        return probe.getsockname()[0]


# By rank: the group that this process has joined, and the buffer that it receives into.
_joined: dict[int, Member] = {}
_inboxes: dict[int, torch.Tensor] = {}


@dataclass(frozen=True)
class BroadcastBucket(WeightBucket):
    rendezvous: Rendezvous
    first_rank: int

    def fetch(self, device: torch.device, rank: int) -> torch.Tensor:
        rank += self.first_rank
        if rank not in _joined or _joined[rank].rendezvous != self.rendezvous:
            for earlier in [key for key, member in _joined.items() if member.rendezvous != self.rendezvous]:
                _joined.pop(earlier).leave()
            _inboxes.clear()
            _joined[rank] = Member(self.rendezvous, rank)
        if self.rendezvous.backend == "nccl":
            inbox = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        else:
            if rank not in _inboxes or len(_inboxes[rank]) < self.nbytes:
                _inboxes[rank] = torch.empty(self.nbytes, dtype=torch.uint8)
            inbox = _inboxes[rank][: self.nbytes]
        try:
            _joined[rank].broadcast(inbox)
        except BaseException:
            # Closing our connections frees the peers that wait for us to pass the bucket on.
            _joined.pop(rank).leave()
            raise
        return inbox


class BroadcastTransport(Transport):
    def __init__(self, receivers: list[Receiver], backend: Backend, device: torch.device, address: str) -> None:
        super().__init__()
        self.description = f"a {backend} broadcast"
        if backend == "nccl":
            self.device = device
        *self._first_ranks, world_size = accumulate((receiver.ranks for receiver in receivers), initial=1)
        # Given only a port, the store would listen on every interface.
        listener = socket.create_server((address, 0), family=_family(address))
        port = listener.getsockname()[1]
        self._store: dist.TCPStore | None = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._rendezvous = Rendezvous(f"relax-{uuid.uuid4().hex}", address, port, world_size, backend)
        self._member: Member | None = None
        self._sent: Future[object] = Future()

    def dispatch(self, slot: int, entries: tuple[Entry, ...]) -> list[WeightBucket]:
        # On a thread, so that the caller hears of a dead engine at once rather than when the broadcast times out.
        payload = self.buffers[slot][: entries[-1].end]
        self._sent = start_thread(lambda: self._broadcast(payload))
        return [BroadcastBucket(entries, self._rendezvous, rank) for rank in self._first_ranks]

    def _broadcast(self, payload: torch.Tensor) -> str | None:
        """Returns an error's text and not the error, whose traceback would keep the group's connections open."""
        try:
            member = self._member = self._member or Member(self._rendezvous, 0)
            member.broadcast(payload)
        except Exception as error:
            return str(error)
        return None

    def settle(self) -> None:
        if (error := self._sent.result()) is not None:
            raise RelaxError(f"Sending weights by {self.description} failed: {error}")

    def close(self) -> None:
        super().close()
        self._store = None  # This unblocks everything that waits for a dead engine to join, including our thread.
        member, self._member = self._member, None
        if member:
            member.leave()
