"""Attention over a pack, with gradients. No key is copied for the sequences that share it.

One kernel gives the queries' gradients and another those of the keys and values, so no sum needs an atomic addition
and a gradient is the same in every run.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from relax.backends.packing import Pack
from relax.backends.torch.triton.attention import LOG2_E, SPAN_FIELDS, HeadShape, Span, attend, key_head, query_rows
from relax.backends.torch.triton.tiles import dot, load_float

# The keys' kernel holds two gradients in registers, so it takes fewer queries at a time.
QUERY_TILE = 32


@triton.jit(do_not_specialize=["table_width"])
def _query_gradients(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_totals: tl.tensor,
    grad_out: tl.tensor,
    baselines: tl.tensor,
    out: tl.tensor,
    grad_query: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    scale: tl.tensor,
    table_width: tl.tensor,
    LOG2_E: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Also writes each row's baseline: the mean, under its softmax, of the gradients of its weights."""
    span = spans + tl.program_id(0) // KEY_HEADS * SPAN_FIELDS
    token, row, used = query_rows(span, HEADS, KEY_HEADS, TILE)
    path, column = table + tl.load(span).to(tl.int64) * table_width, tl.arange(0, COLUMNS)[None, :]
    at, inside = row[:, None] * SIZE + column, used[:, None] & (column < SIZE)
    q, upstream = tl.load(query + at, inside, other=0.0), tl.load(grad_out + at, inside, other=0.0)
    position = tl.load(positions + token, used, other=-1).to(tl.int32)
    log_total = tl.load(log_totals + row, used, other=0.0)
    baseline = tl.sum(upstream.to(tl.float32) * load_float(out + at, inside), 1)
    tl.store(baselines + row, baseline, used)

    sums, end = tl.zeros([TILE, COLUMNS], tl.float32), tl.max(position) + 1
    for start in range(0, end, TILE):
        key = start + tl.arange(0, TILE)
        slot = tl.load(path + key, key < end, other=0).to(tl.int64) * KEY_HEADS + key_head(KEY_HEADS)
        key_at, stored = slot[:, None] * SIZE + column, (key < end)[:, None] & (column < SIZE)
        k, v = tl.load(keys + key_at, stored, other=0.0), tl.load(values + key_at, stored, other=0.0)
        scores = dot(q, tl.trans(k), tl.zeros([TILE, TILE], tl.float32)) * (scale * LOG2_E) - log_total[:, None]
        weights = tl.exp2(tl.where(key[None, :] <= position[:, None], scores, -float("inf")))
        grad_weights = dot(upstream, tl.trans(v), tl.zeros([TILE, TILE], tl.float32))
        sums = dot((weights * (grad_weights - baseline[:, None])).to(k.dtype), k, sums)
    tl.store(grad_query + at, sums * scale, inside)


@triton.jit(do_not_specialize=["count"])
def _key_gradients(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_totals: tl.tensor,
    grad_out: tl.tensor,
    baselines: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    reader_ends: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    LOG2_E: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    group: tl.constexpr = HEADS // KEY_HEADS
    first = tl.program_id(0) // KEY_HEADS * TILE
    key, column = first + tl.arange(0, TILE), tl.arange(0, COLUMNS)[None, :]
    key_at = (key.to(tl.int64) * KEY_HEADS + key_head(KEY_HEADS))[:, None] * SIZE + column
    stored = (key < count)[:, None] & (column < SIZE)
    k, v = tl.load(keys + key_at, stored, other=0.0), tl.load(values + key_at, stored, other=0.0)
    reader_end = tl.load(reader_ends + key, key < count, other=0)

    key_sums, value_sums = tl.zeros([TILE, COLUMNS], tl.float32), tl.zeros([TILE, COLUMNS], tl.float32)
    for start in range(first * group, tl.max(reader_end) * group, QUERIES):
        lane = start + tl.arange(0, QUERIES)
        token = lane // group
        row, used = token.to(tl.int64) * HEADS + key_head(KEY_HEADS) * group + lane % group, token < count
        at, inside = row[:, None] * SIZE + column, used[:, None] & (column < SIZE)
        q, upstream = tl.load(query + at, inside, other=0.0), tl.load(grad_out + at, inside, other=0.0)
        scores = dot(k, tl.trans(q), tl.zeros([TILE, QUERIES], tl.float32)) * (scale * LOG2_E)
        scores -= tl.load(log_totals + row, used, other=0.0)[None, :]
        visible = (key[:, None] <= token[None, :]) & (token[None, :] < reader_end[:, None])
        weights = tl.exp2(tl.where(visible, scores, -float("inf")))
        value_sums = dot(weights.to(q.dtype), upstream, value_sums)
        grad_weights = dot(v, tl.trans(upstream), tl.zeros([TILE, QUERIES], tl.float32))
        grad_scores = weights * (grad_weights - tl.load(baselines + row, used, other=0.0)[None, :])
        key_sums = dot(grad_scores.to(q.dtype), q, key_sums)
    tl.store(grad_keys + key_at, key_sums * scale, stored)
    tl.store(grad_values + key_at, value_sums, stored)


class TritonPackAttention:
    """Built once for a pack, and called by every layer with tensors of [tokens, heads, head size]."""

    def __init__(self, pack: Pack, shape: HeadShape, device: torch.device) -> None:
        table, spans = np.zeros((len(pack.tails), max(map(len, pack.paths))), np.int32), []
        for row, (index, tail) in enumerate(pack.tails):
            path = pack.paths[index]
            table[row, : len(path)] = path
            spans.append(Span(row, int(path[-tail]), tail))
        arrays = pack.positions.astype(np.int64), table, shape.tiled(spans), pack.reader_ends.astype(np.int32)
        *self.layout, self.reader_ends = (torch.from_numpy(array).to(device) for array in arrays)
        self.shape = shape

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        scale = self.shape.size**-0.5 if scale is None else scale
        return _Attend.apply(self, scale, query.contiguous(), key.contiguous(), value.contiguous())


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pack: TritonPackAttention, scale: float, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        out, log_totals = attend(query, key.unsqueeze(2), value.unsqueeze(2), scale, *pack.layout)
        ctx.save_for_backward(query, key, value, log_totals, out)
        ctx.pack, ctx.scale = pack, scale
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, log_totals, out = ctx.saved_tensors
        shape, (_, table, spans) = ctx.pack.shape, ctx.pack.layout
        inputs = query, key, value, log_totals, gradients[0].contiguous(), torch.empty_like(log_totals)
        grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))
        options = shape.constants | {"LOG2_E": LOG2_E, "num_stages": 2}
        _query_gradients[(len(spans) * shape.key_heads,)](
            *inputs, out, grad_query, *ctx.pack.layout, ctx.scale, table.shape[1], **options
        )
        _key_gradients[(triton.cdiv(len(key), shape.tile) * shape.key_heads,)](
            *inputs, grad_key, grad_value, ctx.pack.reader_ends, ctx.scale, len(key), QUERIES=QUERY_TILE, **options
        )
        return None, None, grad_query, grad_key, grad_value
