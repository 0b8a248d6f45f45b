"""Prepares a rank's process for Megatron: its device, and its process groups."""

import contextlib
import ipaddress
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from relax.backends.megatron import core
from relax.backends.megatron.layout import Layout
from relax.backends.protocols import Rank
from relax.config.settings import Settings


def select_device(device: torch.device) -> None:
    """Megatron allocates on the current GPU. That is a setting of the thread, and an actor may call from any."""
    if device.type != "cpu":
        torch.cuda.set_device(device.index or 0)


@contextlib.contextmanager
def building_on(device: torch.device) -> Iterator[None]:
    """The setting in which Megatron's objects are built."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # Advice on kernels that are optional.
        if device.type == "cpu":
            from relax.backends.megatron import cpu_shim

            cpu_shim.install()
            stack.enter_context(cpu_shim.building())
        select_device(device)
        yield


def join(settings: Settings, rank: Rank, layout: Layout) -> None:
    minutes = settings.distributed_timeout_minutes
    if not dist.is_initialized():
        timeout = timedelta(minutes=minutes)
        store = _store(rank, timeout)
        backend = "gloo" if rank.device == "cpu" else "nccl"
        dist.init_process_group(backend, store=store, rank=rank.rank, world_size=rank.world_size, timeout=timeout)
    core.parallel_state.destroy_model_parallel()
    core.parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        distributed_timeout_minutes=minutes,
        create_gloo_process_groups=False,
    )
    core.tensor_parallel.model_parallel_cuda_manual_seed(settings.seed)


def _store(rank: Rank, timeout: timedelta) -> dist.Store:
    """Ranks that meet on the loopback address stay on it. By default, torch would listen to the whole network."""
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
