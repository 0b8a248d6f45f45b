"""Counts the tensors that a forward and a backward pass hold, and skips their large products."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from relax.backends.attention import PackAttention
from relax.backends.megatron.architecture import Architecture
from relax.backends.megatron.blocks import DeltaNet
from relax.backends.torch.native.fused import RMSNorm
from relax.preflight.memory.probe import LayerBytes

# The number of tokens is a multiple of this prime, which tells a product for tokens from a weight's gradient.
TOKEN_FACTOR = 23
PRODUCTS = ("mm", "addmm", "_grouped_mm")


def tokens_for(model: Architecture, tensor_ranks: int = 1) -> int:
    """Few, unless they must fill a delta net's chunks. They split evenly among twice the tensor-parallel ranks."""
    return TOKEN_FACTOR * math.lcm(2 * tensor_ranks, 8 if model.first(DeltaNet) else 1)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """NumPy's take neither time nor memory until they are written to."""
    return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


class Counter(TorchDispatchMode):
    """`held` is the size of the tensors made under it that are still alive, less those shaped like a weight."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._weights = {shape for each in model.parameters() for shape in (each.shape, each.shape[::-1])}
        self.held = self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name in PRODUCTS:
            left, right = args[name == "addmm" :][:2]
            result = self._product(left, right, args[2] if name == "_grouped_mm" and right.dim() == 2 else None)
            if all(size % TOKEN_FACTOR for size in result.shape[-2:]):
                return result
        else:
            result = operator(*args, **kwargs)
        seen = {each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        for tensor in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if (storage := tensor.untyped_storage()) not in seen and tensor.shape not in self._weights:
                seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    @staticmethod
    def _product(left: torch.Tensor, right: torch.Tensor, groups: torch.Tensor | None) -> torch.Tensor:
        return _zeros((*(() if groups is None else groups.shape), len(left), right.shape[-1]), left.dtype)

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def count(
    model: torch.nn.Module, forward: Callable[[], torch.Tensor], leaf: torch.Tensor | None, tokens: int
) -> LayerBytes:
    """The backward pass goes from what `forward` returns to `leaf`, or without one to all that needs a gradient."""
    with Counter(model) as counter:
        output = forward()
        kept = counter.held
        output.backward(torch.zeros_like(output), inputs=None if leaf is None else [leaf])
    return LayerBytes(kept / tokens, counter.peak / tokens)


class _FlashAttention(torch.autograd.Function):
    """Allocates and keeps what flash attention does: its inputs, its output, and one number a query and head."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        output = torch.zeros_like(query)
        ctx.save_for_backward(query, key, value, output, query.new_zeros(query.shape[:2], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        query, key, value, *_ = ctx.saved_tensors
        summed = torch.zeros_like(query, dtype=torch.float32)
        return summed.to(query.dtype), torch.zeros_like(key), torch.zeros_like(value)


@contextlib.contextmanager
def as_on_a_gpu(dtype: torch.dtype) -> Iterator[None]:
    """On a GPU, torch's norm keeps no fp32 copies, and in half precision attention is flash attention."""
    batched = PackAttention.batched

    def norm(x: torch.Tensor, shape: Any, weight: torch.Tensor | None = None, eps: float | None = None) -> Any:
        return RMSNorm.apply(x, x.new_ones(shape) if weight is None else weight, 1e-6)

    def attention(self: PackAttention, *arguments: Any, sink: bool) -> torch.Tensor:
        is_flash = dtype != torch.float32 and not (arguments[-1] and sink)
        return (PackAttention.flash if is_flash else batched)(self, *arguments, sink=sink)

    flash = mock.Mock(varlen_attn=lambda *arguments, **_: _FlashAttention.apply(*arguments[:3]))
    with (
        mock.patch.object(F, "rms_norm", norm),
        mock.patch.object(PackAttention, "batched", attention),
        mock.patch.dict("sys.modules", {"torch.nn.attention.varlen": flash}),
    ):
        yield
