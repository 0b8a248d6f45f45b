"""A residual addition and the RMS norm that follows it."""

from typing import Any

import torch
import triton
import triton.language as tl

from relax.backends.torch.triton.tiles import PARTIAL_SUMS, load_float, row_tile


@triton.jit(do_not_specialize=["count"])
def _forward(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    count: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    rounded = (load_float(residual + at, inside) + load_float(update + at, inside)).to(summed.dtype.element_ty)
    tl.store(summed + at, rounded, inside)
    x = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON)
    tl.store(normed + at, x * scale * load_float(weight + column, column < WIDTH), inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    summed: tl.tensor,
    weight: tl.tensor,
    grad_summed: tl.tensor,
    grad_normed: tl.tensor,
    grad_input: tl.tensor,
    grad_weight: tl.tensor,
    count: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    gain, partial = load_float(weight + column, column < WIDTH), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
        x, upstream = load_float(summed + at, inside), load_float(grad_normed + at, inside)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON)
        unit, grad_unit = x * scale, upstream * gain
        partial += upstream * unit
        across = grad_unit - unit * tl.sum(grad_unit * unit, 1, keep_dims=True) / WIDTH
        tl.store(grad_input + at, across * scale + load_float(grad_summed + at, inside), inside)
    tl.store(grad_weight + tl.program_id(0) * WIDTH + column, tl.sum(partial, 0, keep_dims=True), column < WIDTH)


class AddNorm(torch.autograd.Function):
    """Returns `residual + update`, and its norm."""

    @staticmethod
    def forward(
        ctx: Any, residual: torch.Tensor, update: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (count, width), tile = residual.shape, row_tile(len(weight))
        summed, normed = residual.new_empty(count, width), residual.new_empty(count, width)
        inputs = residual.contiguous(), update.contiguous(), weight
        _forward[(triton.cdiv(count, tile["ROWS"]),)](*inputs, summed, normed, count, epsilon, width, **tile)
        ctx.save_for_backward(summed, weight)
        ctx.epsilon = epsilon
        return summed, normed

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        summed, weight = ctx.saved_tensors
        (count, width), tile = summed.shape, row_tile(len(weight))
        programs = min(triton.cdiv(count, tile["ROWS"]), PARTIAL_SUMS)
        grad_input, partials = torch.empty_like(summed), summed.new_empty(programs, width, dtype=torch.float32)
        upstream = (gradient.contiguous() for gradient in gradients)
        _backward[(programs,)](summed, weight, *upstream, grad_input, partials, count, ctx.epsilon, width, **tile)
        return grad_input, grad_input, partials.sum(0), None
