"""Prepares a rank's process for Megatron: its device, and its process groups."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch

from relax.backends.distributed import init_distributed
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
    """The context in which Megatron's objects must be built."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # Megatron warns about optional kernels.
        if device.type == "cpu":
            from relax.backends.megatron import cpu_shim

            cpu_shim.install()
            stack.enter_context(cpu_shim.building())
        select_device(device)
        yield


def join(settings: Settings, rank: Rank, layout: Layout) -> None:
    init_distributed(rank, settings.distributed_timeout_minutes, "gloo" if rank.device == "cpu" else "nccl")
    _form_groups(layout, settings.distributed_timeout_minutes)
    core.tensor_parallel.model_parallel_cuda_manual_seed(settings.seed)


@functools.lru_cache(maxsize=1)
def _form_groups(layout: Layout, minutes: int) -> None:
    """This is cached, so that the critic reuses the policy's process groups."""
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
