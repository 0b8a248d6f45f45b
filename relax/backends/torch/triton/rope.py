"""Splits the joint projection into queries, keys and values, with RoPE and Qwen3's norm of each head.

A row of a tile is one head of one token. Its two halves are the pairs that RoPE rotates.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from relax.backends.torch.triton.tiles import PARTIAL_SUMS, load_float, row_tile


@triton.jit
def _load_halves(pointers: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return load_float(pointers, mask), load_float(pointers + HALF, mask)


@triton.jit
def _store_halves(pointers: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(pointers, low, mask)
    tl.store(pointers + HALF, high, mask)


@triton.jit
def _gains(
    query_gain: tl.tensor, key_gain: tl.tensor, is_query: tl.tensor, column: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    query_low, query_high = _load_halves(query_gain + column, column < HALF, HALF)
    key_low, key_high = _load_halves(key_gain + column, column < HALF, HALF)
    return tl.where(is_query, query_low, key_low), tl.where(is_query, query_high, key_high)


@triton.jit(do_not_specialize=["count"])
def _forward(
    joint: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    count: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = row // (HEADS + 2 * KEY_HEADS), row % (HEADS + 2 * KEY_HEADS)
    inside, is_query, is_value = (token < count) & (column < HALF), head < HEADS, head >= HEADS + KEY_HEADS
    query_at = (token * HEADS + head) * 2 * HALF + column
    key_at = (token * KEY_HEADS + head % KEY_HEADS) * 2 * HALF + column

    low, high = _load_halves(joint + row * 2 * HALF + column, inside, HALF)
    _store_halves(value + key_at, low, high, inside & is_value, HALF)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + EPSILON)
        gain_low, gain_high = _gains(query_gain, key_gain, is_query, column, HALF)
        low, high = low * scale * gain_low, high * scale * gain_high
    cos, sin = load_float(cosines + token * HALF + column, inside), load_float(sines + token * HALF + column, inside)
    low, high = low * cos - high * sin, high * cos + low * sin
    _store_halves(query + query_at, low, high, inside & is_query, HALF)
    _store_halves(key + key_at, low, high, inside & ~(is_query | is_value), HALF)


@triton.jit(do_not_specialize=["count"])
def _backward(
    joint: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    grad_joint: tl.tensor,
    grad_gains: tl.tensor,
    count: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    query_low, query_high = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    key_low, key_high = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(tl.program_id(0) * ROWS, count * (HEADS + 2 * KEY_HEADS), tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        token, head = row // (HEADS + 2 * KEY_HEADS), row % (HEADS + 2 * KEY_HEADS)
        inside, is_query, is_value = (token < count) & (column < HALF), head < HEADS, head >= HEADS + KEY_HEADS
        query_at = (token * HEADS + head) * 2 * HALF + column
        key_at = (token * KEY_HEADS + head % KEY_HEADS) * 2 * HALF + column

        # A row is masked out of two of the three gradients, and gets zeros from those.
        low, high = _load_halves(grad_query + query_at, inside & is_query, HALF)
        more_low, more_high = _load_halves(grad_key + key_at, inside & ~(is_query | is_value), HALF)
        low, high = low + more_low, high + more_high
        cos = load_float(cosines + token * HALF + column, inside)
        sin = load_float(sines + token * HALF + column, inside)
        low, high = low * cos + high * sin, high * cos - low * sin
        if query_gain is not None:
            unit_low, unit_high = _load_halves(joint + row * 2 * HALF + column, inside & ~is_value, HALF)
            squares = tl.sum(unit_low * unit_low + unit_high * unit_high, 1, keep_dims=True)
            scale = tl.rsqrt(squares / (2 * HALF) + EPSILON)
            unit_low, unit_high = unit_low * scale, unit_high * scale
            query_low += tl.where(is_query, low * unit_low, 0)
            query_high += tl.where(is_query, high * unit_high, 0)
            key_low += tl.where(is_query, 0, low * unit_low)
            key_high += tl.where(is_query, 0, high * unit_high)
            gain_low, gain_high = _gains(query_gain, key_gain, is_query, column, HALF)
            low, high = low * gain_low, high * gain_high
            along = tl.sum(low * unit_low + high * unit_high, 1, keep_dims=True) / (2 * HALF)
            low, high = (low - unit_low * along) * scale, (high - unit_high * along) * scale
        more_low, more_high = _load_halves(grad_value + key_at, inside & is_value, HALF)
        _store_halves(grad_joint + row * 2 * HALF + column, low + more_low, high + more_high, inside, HALF)
    if query_gain is not None:
        partial, real = grad_gains + tl.program_id(0) * 4 * HALF + column, column < HALF
        _store_halves(partial, tl.sum(query_low, 0)[None, :], tl.sum(query_high, 0)[None, :], real, HALF)
        _store_halves(partial + 2 * HALF, tl.sum(key_low, 0)[None, :], tl.sum(key_high, 0)[None, :], real, HALF)


def _tile(half: int) -> dict[str, int]:
    return row_tile(2 * half) | {"COLUMNS": triton.next_power_of_2(half)}


class SplitHeads(torch.autograd.Function):
    """`cos` and `sin` are [tokens, half a head]. The gains are the weights of the heads' norms, if there are any."""

    @staticmethod
    def forward(
        ctx: Any,
        joint: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        query_gain: torch.Tensor | None,
        key_gain: torch.Tensor | None,
        epsilon: float,
        heads: int,
    ) -> tuple[torch.Tensor, ...]:
        joint, (count, half) = joint.contiguous(), cos.shape
        key_heads = (joint.shape[1] // (2 * half) - heads) // 2
        outputs = tuple(joint.new_empty(count, each, 2 * half) for each in (heads, key_heads, key_heads))
        ctx.sizes, ctx.joint_shape = (count, epsilon, heads, key_heads, half), joint.shape
        ctx.programs = triton.cdiv(count * (heads + 2 * key_heads), _tile(half)["ROWS"])
        _forward[(ctx.programs,)](joint, cos, sin, query_gain, key_gain, *outputs, *ctx.sizes, **_tile(half))
        ctx.save_for_backward(None if query_gain is None else joint, cos, sin, query_gain, key_gain)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved, programs, half = ctx.saved_tensors, min(ctx.programs, PARTIAL_SUMS), ctx.sizes[-1]
        grad_joint = gradients[0].new_empty(ctx.joint_shape)
        partials = grad_joint.new_empty(programs, 2, 2 * half, dtype=torch.float32)
        upstream = (gradient.contiguous() for gradient in gradients)
        _backward[(programs,)](*saved, *upstream, grad_joint, partials, *ctx.sizes, **_tile(half))
        grad_gains = (None, None) if saved[0] is None else partials.sum(0).unbind()
        return grad_joint, None, None, *grad_gains, None, None
