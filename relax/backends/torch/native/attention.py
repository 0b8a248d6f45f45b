"""Causal attention over a pack in fp32, through attention.c. No key is copied for the sequences that share it."""

import ctypes
from typing import Any

import torch

from relax.backends.packing import Pack
from relax.backends.torch.native.library import WIDEST_VECTOR, address

BAND = 2 * WIDEST_VECTOR


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("tokens", "heads", "key_heads", "head_size")),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("ends", "query", "key", "value", "out", "log_totals", "scores", "seen")),
    )


class NativeAttention:
    """A replacement for `PackAttention` that calls the C kernels."""

    def __init__(self, pack: Pack, library: ctypes.CDLL) -> None:
        self.library, ends = library, pack.reader_ends
        self._ends, self._threads = torch.from_numpy(ends), torch.get_num_threads()
        self._scores = torch.empty(self._threads, 2, len(ends) + BAND, BAND)
        self._seen = torch.empty(self._threads, len(ends), dtype=torch.int64)

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        assert len(query) == len(key) == len(self._ends) and key.shape == value.shape
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return _Attend.apply(self, scale, query.contiguous(), key.contiguous(), value.contiguous())

    def launch(self, kernel: Any, scale: float, tensors: tuple[torch.Tensor, ...], *more: torch.Tensor) -> None:
        (tokens, heads, size), key_heads = tensors[0].shape, tensors[1].shape[1]
        ends, seen = address(self._ends, torch.int64), address(self._seen, torch.int64)
        arguments = _Arguments(
            tokens, heads, key_heads, size, scale, ends, *map(address, (*tensors, self._scores)), seen
        )
        kernel(ctypes.byref(arguments), *map(address, more), self._threads)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: NativeAttention, scale: float, *inputs: torch.Tensor) -> torch.Tensor:
        query = inputs[0]
        out, log_totals = torch.empty_like(query), query.new_empty(query.shape[1], len(query) + BAND)
        attention.launch(attention.library.attention_forward, scale, (*inputs, out, log_totals))
        ctx.save_for_backward(*inputs, out, log_totals)
        ctx.attention, ctx.scale = attention, scale
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, *_ = saved = ctx.saved_tensors
        (tokens, heads, size), key_heads, attention = query.shape, key.shape[1], ctx.attention
        grad_query, shares = torch.empty_like(query), query.new_empty(2, key_heads, heads // key_heads, tokens, size)
        kernel = attention.library.attention_backward
        attention.launch(kernel, ctx.scale, saved, gradients[0].contiguous(), grad_query, *shares)
        return None, None, grad_query, *shares.sum(2).transpose(1, 2).contiguous()
