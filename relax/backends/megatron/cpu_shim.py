"""Lets the unmodified megatron-core run on the CPU, over gloo. No arithmetic is replaced.

Megatron names the device "cuda" throughout. Its modules are given a view of `torch` in which that name, its streams
and its random generator mean the CPU's. All other code in the process keeps the real `torch`.
"""

import contextlib
import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist


class _View(types.ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, module: types.ModuleType, **replacements: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replacements, __getattr__=functools.partial(getattr, module))


class _Stream:
    """The CPU has finished an operation when the call returns, so there is nothing to wait for."""

    def wait_stream(self, other: "_Stream") -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


def _on_the_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _all_gather(outputs: list[torch.Tensor], mine: torch.Tensor, group: Any = None) -> None:
    """NCCL gathers tensors of different sizes, as expert tensor parallelism needs. Gloo does not."""
    outputs[dist.get_rank(group)].copy_(mine)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, dist.get_process_group_ranks(group or dist.group.WORLD)[rank], group)


def _torch_without_a_gpu() -> types.ModuleType:
    stream = _Stream()
    cuda = _View(
        torch.cuda,
        is_available=lambda: False,
        current_device=lambda: torch.device("cpu"),
        synchronize=lambda: None,
        Stream=lambda *args, **kwargs: stream,
        current_stream=lambda: stream,
        stream=lambda stream: contextlib.nullcontext(),
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    factories = {name: _on_the_cpu(getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")}
    return _View(torch, cuda=cuda, distributed=_View(dist, all_gather=_all_gather), **factories)


def before_import() -> None:
    # Where these are installed, as in a GPU image, Megatron calls their kernels whatever the device.
    for name in ("transformer_engine", "apex"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # megatron-core 0.19 imports Triton for one GPU feature, and CPU builds of torch come without it.
    if importlib.util.find_spec("triton") is None:
        name = "megatron.core.transformer.moe.ops.paged_stash"
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module).update(dict.fromkeys(["GLOBAL_BLOCK_SIZE", "paged_stash_copy_kernel", "paged_stash_pop_kernel"]))


def install() -> None:
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    view = _torch_without_a_gpu()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and getattr(module, "torch", None) is torch:
            vars(module)["torch"] = view
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    # The sizes of an all-to-all must be an array, but are converted only on their way off a GPU.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **kwargs: (
        value.numpy() if as_numpy and torch.is_tensor(value) else value
    )
    # Megatron's fusions are `torch.compile`d, which on the CPU needs a C++ compiler, and minutes.
    torch.compiler.set_stance("force_eager")


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Patches two tensor methods that assume a GPU, only while the model and the optimizer are built."""

    def type_name(tensor: torch.Tensor) -> str:
        return {torch.float32: "torch.cuda.FloatTensor", torch.bfloat16: "torch.cuda.BFloat16Tensor"}[tensor.dtype]

    with (
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
        mock.patch.object(torch.nn.Parameter, "type", type_name),
    ):
        yield
