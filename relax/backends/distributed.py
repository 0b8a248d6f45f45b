"""Initialises torch.distributed for a trainer's ranks."""

import ipaddress
import os
import socket
import sys
from datetime import timedelta

import torch.distributed as dist

from relax.backends.protocols import Rank


def init_distributed(rank: Rank, minutes: int, backend: str) -> None:
    """Does nothing for a process's second model, such as the critic."""
    if not dist.is_initialized():
        timeout = timedelta(minutes=minutes)
        store = _store(rank, timeout)
        dist.init_process_group(backend, store=store, rank=rank.rank, world_size=rank.world_size, timeout=timeout)


def _store(rank: Rank, timeout: timedelta) -> dist.Store:
    """A rendezvous on loopback listens only there. By default, torch would listen on every interface."""
    address, listener = socket.getaddrinfo(rank.master_address, rank.master_port)[0], None
    if rank.world_size == 1 or ipaddress.ip_address(address[4][0]).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if rank.world_size == 1:
            return dist.HashStore()
        if rank.rank == 0:
            listener = socket.create_server(address[4], family=address[0]).detach()
    return dist.TCPStore(
        rank.master_address, rank.master_port, rank.world_size, rank.rank == 0, timeout, master_listen_fd=listener
    )
