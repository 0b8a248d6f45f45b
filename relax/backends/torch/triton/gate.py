"""silu(gate) * up, from rows that hold the gate's values and then the up projection's."""

from typing import Any

import torch
import triton
import triton.language as tl

from relax.backends.torch.triton.tiles import AS_WRITTEN, TILE_VALUES, load_float


@triton.jit
def _places(count: tl.tensor, WIDTH: tl.constexpr, VALUES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where this program's values lie in the output, where their gates lie in the input, and which of them exist."""
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    row = at // WIDTH
    return at, at + row * WIDTH, row < count


@triton.jit(do_not_specialize=["count"])
def _forward(both: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, VALUES: tl.constexpr) -> None:
    at, gate_at, inside = _places(count, WIDTH, VALUES)
    gate, up = load_float(both + gate_at, inside), load_float(both + gate_at + WIDTH, inside)
    tl.store(out + at, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    both: tl.tensor,
    grad_out: tl.tensor,
    grad_both: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    at, gate_at, inside = _places(count, WIDTH, VALUES)
    gate, up = load_float(both + gate_at, inside), load_float(both + gate_at + WIDTH, inside)
    sigmoid = tl.sigmoid(gate)
    upstream = load_float(grad_out + at, inside) * sigmoid
    tl.store(grad_both + gate_at, upstream * up * (1 + gate * (1 - sigmoid)), inside)
    tl.store(grad_both + gate_at + WIDTH, upstream * gate, inside)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: torch.Tensor) -> torch.Tensor:
        both, out = both.contiguous(), both.new_empty(len(both), both.shape[1] // 2)
        _forward[(triton.cdiv(out.numel(), TILE_VALUES),)](both, out, *out.shape, TILE_VALUES, **AS_WRITTEN)
        ctx.save_for_backward(both)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        (both,), upstream = ctx.saved_tensors, gradients[0].contiguous()
        grad_both = torch.empty_like(both)
        _backward[(triton.cdiv(upstream.numel(), TILE_VALUES),)](
            both, upstream, grad_both, *upstream.shape, TILE_VALUES
        )
        return grad_both
