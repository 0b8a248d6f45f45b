"""Attention over the paged cache in plain torch. It gathers each sequence's pages, and so copies what it reads."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from relax.backends.attention import causal_mask, with_sink_key, with_sink_logits
from relax.backends.torch.kv_cache import KVCache
from relax.backends.torch.pages import PAGE_TOKENS, pages_for
from relax.backends.torch.scheduler import Chunk, page_table


class _Paged:
    def __init__(self, cache: KVCache, slots: torch.Tensor, table: torch.Tensor) -> None:
        self._cache, self._table = cache, table
        self._pages, self._offsets = slots // PAGE_TOKENS, slots % PAGE_TOKENS

    def _store(self, layer: int, *computed: torch.Tensor) -> list[torch.Tensor]:
        for stored, values in zip(self._cache.layers[layer], computed, strict=True):
            stored[self._pages, :, self._offsets] = values
        return self._cache.layers[layer]

    def __call__(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float | None,
        *options: Any,
    ) -> torch.Tensor:
        window, sinks = options or (None, None)
        scale = scale or q.shape[2] ** -0.5
        q = q if sinks is None else with_sink_logits(q, sinks, scale)
        return self._attend(q, self._store(layer, k, v), scale, window, sinks is not None)[..., : v.shape[2]]

    def _attend(
        self, q: torch.Tensor, stored: list[torch.Tensor], scale: float, window: int | None, sink: bool
    ) -> torch.Tensor:
        raise NotImplementedError

    @staticmethod
    def _gather(stored: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        """[rows of the table, heads, tokens, size]"""
        heads, size = stored.shape[1], stored.shape[3]
        blocks = table[:, None] * heads + torch.arange(heads, device=table.device)[:, None]
        return stored.flatten(0, 1).index_select(0, blocks.flatten()).view(len(table), heads, -1, size)


class PrefillAttention(_Paged):
    def __init__(self, cache: KVCache, slots: torch.Tensor, positions: torch.Tensor, chunks: list[Chunk]) -> None:
        super().__init__(cache, slots, torch.from_numpy(page_table([c.rows[0] for c in chunks])).to(cache.device))
        self._lengths, self._ends = [len(chunk.tokens) for chunk in chunks], [chunk.end for chunk in chunks]
        self._masks = [
            functools.cache(functools.partial(causal_mask, own, chunk.end, cache.dtype))
            for chunk, own in zip(chunks, positions.split(self._lengths), strict=True)
        ]

    def _attend(
        self, q: torch.Tensor, stored: list[torch.Tensor], scale: float, window: int | None, sink: bool
    ) -> torch.Tensor:
        results = []
        for own, pages, end, masks in zip(q.split(self._lengths), self._table, self._ends, self._masks, strict=True):
            # Each key head is a batch of its query heads. CUDA's efficient kernel takes no mask with fewer key heads.
            grouped = own.transpose(0, 1).unflatten(0, (stored[0].shape[1], -1))
            keys, values = (self._gather(each, pages[None, : pages_for(end)])[0, :, None, :end] for each in stored)
            gathered = with_sink_key(keys, values, 2) if sink else (keys, values)
            keys, values = (each.expand(-1, grouped.shape[1], -1, -1) for each in gathered)
            mask = masks(window, sink) if len(own) < end or sink or end > (window or end) else None
            result = F.scaled_dot_product_attention(grouped, keys, values, mask, is_causal=mask is None, scale=scale)
            results.append(result.flatten(0, 1).transpose(0, 1))
        return torch.cat(results)


class DecodeAttention(_Paged):
    def __init__(self, cache: KVCache, slots: torch.Tensor, positions: torch.Tensor, table: torch.Tensor) -> None:
        super().__init__(cache, slots, table)
        self._positions = positions
        self._in_reach = functools.cache(functools.partial(_in_reach, table, positions, cache.dtype))

    def _attend(
        self, q: torch.Tensor, stored: list[torch.Tensor], scale: float, window: int | None, sink: bool
    ) -> torch.Tensor:
        table, mask = self._in_reach(window, sink)
        keys, values = (self._gather(each, table) for each in stored)
        keys, values = with_sink_key(keys, values, 2) if sink else (keys, values)
        # The query heads that share a key head are treated as one short sequence, so the keys are read only once.
        grouped = q.contiguous().unflatten(1, (keys.shape[1], -1))
        return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)


def _in_reach(
    table: torch.Tensor, positions: torch.Tensor, dtype: torch.dtype, window: int | None, sink: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The pages that each row's next token attends to, and its mask over them."""
    if window and (count := pages_for(window) + 1) < table.shape[1]:
        first = (positions // PAGE_TOKENS + 1 - count).clamp(min=0)
        table = table.gather(1, first[:, None] + torch.arange(count, device=table.device))
        positions = positions - first * PAGE_TOKENS
    return table, causal_mask(positions[:, None, None], table.shape[1] * PAGE_TOKENS, dtype, window, sink)
