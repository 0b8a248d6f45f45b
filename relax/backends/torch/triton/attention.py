"""Causal attention over keys that lie in pages. One kernel serves training, prefill and decoding.

A query takes in its keys a tile at a time, in order, and tiles start at fixed positions. A tile that lies wholly in
its future changes nothing. So its sums are the same whichever queries it is grouped with, and wherever its keys are
stored. The trainer's keys are simply pages of one token.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from relax.backends.torch.triton.tiles import AS_WRITTEN, dot, row_tile
from relax.sample import Ints

LOG2_E = math.log2(math.e)
# Triton divides the stages between a tile's page numbers and its keys. With fewer, no load overlaps the arithmetic.
PIPELINE_STAGES = 5
LOWEST = tl.constexpr(-1e30)


class Span(NamedTuple):
    """Consecutive queries that read one row of the page table.

    With a `last_key`, they stop before that key and set their running softmax aside. A later span with that
    `first_key` goes on from it. That is how a group reads its prompt once.
    """

    table_row: int
    first_token: int
    tokens: int
    first_key: int = 0
    last_key: int = 0


SPAN_FIELDS = tl.constexpr(len(Span._fields))


class HeadShape(NamedTuple):
    heads: int
    key_heads: int
    size: int
    dtype: torch.dtype

    @property
    def tile(self) -> int:
        """Keys in a tile, and also its queries, counting each head. A tile has to fit in the registers."""
        return 64 if self.size <= 128 and self.dtype.itemsize == 2 else 32

    @property
    def constants(self) -> dict[str, int]:
        tile = {"COLUMNS": max(16, triton.next_power_of_2(self.size)), "TILE": self.tile}
        return {"HEADS": self.heads, "KEY_HEADS": self.key_heads, "SIZE": self.size} | tile

    def tiled(self, spans: Iterable[Span]) -> Ints:
        """The spans, cut to fit a tile. Each one's later queries come first, since they read the most keys."""
        most = self.tile // (self.heads // self.key_heads)
        pieces = [
            (span.table_row, span.first_token + start, min(most, span.tokens - start), span.first_key, span.last_key)
            for span in spans
            for start in reversed(range(0, span.tokens, most))
        ]
        return np.array(pieces, np.int32).reshape(-1, len(Span._fields))


@triton.jit
def query_rows(
    span: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row of a tile: its token, its row in [tokens * heads, size], and whether it is in use."""
    group: tl.constexpr = HEADS // KEY_HEADS
    lane = tl.arange(0, TILE)
    token = tl.load(span + 1).to(tl.int64) + lane // group
    return token, token * HEADS + key_head(KEY_HEADS) * group + lane % group, lane // group < tl.load(span + 2)


@triton.jit
def key_head(KEY_HEADS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % KEY_HEADS


@triton.jit(do_not_specialize=["table_width", "page_bits"])
def _forward(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    aside_sums: tl.tensor,
    aside_softmax: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    scale: tl.tensor,
    table_width: tl.tensor,
    page_bits: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    span = spans + tl.program_id(0) // KEY_HEADS * SPAN_FIELDS
    if tl.load(span + 2) == 0:
        return
    token, row, used = query_rows(span, HEADS, KEY_HEADS, TILE)
    pages, first_key, last_key = table + tl.load(span).to(tl.int64) * table_width, tl.load(span + 3), tl.load(span + 4)
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row[:, None] * SIZE + column, used[:, None] & (column < SIZE)
    q, position = tl.load(query + at, inside, other=0.0), tl.load(positions + token, used, other=0).to(tl.int32)

    resumed = used & (first_key > 0)
    peak = tl.load(aside_softmax + 2 * row, resumed, other=LOWEST)
    total = tl.load(aside_softmax + 2 * row + 1, resumed, other=0.0)
    sums = tl.load(aside_sums + at, inside & (first_key > 0), other=0.0)
    end = tl.where(last_key > 0, last_key, tl.max(position) + 1)
    for start in range(first_key, end, TILE):
        key = start + tl.arange(0, TILE)
        page = tl.load(pages + (key >> page_bits), key < end, other=0).to(tl.int64)
        slot = ((page * KEY_HEADS + key_head(KEY_HEADS)) << page_bits) + (key & ((1 << page_bits) - 1))
        key_at, stored = slot[:, None] * SIZE + column, (key < end)[:, None] & (column < SIZE)
        k, v = tl.load(keys + key_at, stored, other=0.0), tl.load(values + key_at, stored, other=0.0)
        scores = dot(q, tl.trans(k), tl.zeros([TILE, TILE], tl.float32)) * scale
        scores = tl.where(key[None, :] <= position[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        sums = dot(weights.to(v.dtype), v, sums * fade[:, None])

    if last_key > 0:
        tl.store(aside_softmax + 2 * row, peak, used)
        tl.store(aside_softmax + 2 * row + 1, total, used)
        tl.store(aside_sums + at, sums, inside)
    else:
        total = tl.where(used, total, 1.0)
        tl.store(out + at, sums / total[:, None], inside)
        tl.store(log_totals + row, peak + tl.log2(total), used)


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    positions: torch.Tensor,
    table: torch.Tensor,
    *stages: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the result, and the base-2 logarithm of each softmax's total.

    `query` is [tokens, heads, size], and the keys are [pages, key heads, tokens in a page, size]. Each stage is a
    tensor of spans, and starts when the one before it has ended.
    """
    shape = HeadShape(query.shape[1], keys.shape[1], query.shape[2], query.dtype)
    out, log_totals = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
    set_aside = log_totals.numel() if len(stages) > 1 else 1
    tensors = query, keys, values, out, log_totals, *(log_totals.new_empty(set_aside, n) for n in (shape.size, 2))
    scalars = scale * LOG2_E, table.shape[1], keys.shape[2].bit_length() - 1
    for spans in stages:
        grid = (len(spans) * shape.key_heads,)
        _forward[grid](
            *tensors, positions, table, spans, *scalars, **shape.constants, **AS_WRITTEN, num_stages=PIPELINE_STAGES
        )
    return out, log_totals


@triton.jit(do_not_specialize=["count"])
def _store(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, token = tl.arange(0, COLUMNS)[None, :], row // KEY_HEADS
    slot, inside = tl.load(slots + token, token < count, other=0), (token < count) & (column < SIZE)
    target = ((slot // PAGE * KEY_HEADS + row % KEY_HEADS) * PAGE + slot % PAGE) * SIZE + column
    tl.store(keys + target, tl.load(key + row * SIZE + column, inside), inside)
    tl.store(values + target, tl.load(value + row * SIZE + column, inside), inside)


def store(
    key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    """Writes each token's key and value to its slot of the pages."""
    count, tile = len(key), row_tile(key.shape[2])
    grid = (triton.cdiv(count * key.shape[1], tile["ROWS"]),)
    _store[grid](key.contiguous(), value.contiguous(), keys, values, slots, count, *keys.shape[1:], **tile)
