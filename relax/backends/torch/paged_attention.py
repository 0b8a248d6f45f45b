"""Attention over the paged cache in plain torch. It gathers each sequence's pages, and so copies what it reads."""

import torch
import torch.nn.functional as F

from relax.backends.torch.kv_cache import KVCache
from relax.backends.torch.pages import PAGE_TOKENS, pages_for
from relax.backends.torch.scheduler import Chunk, page_table


def _mask(positions: torch.Tensor, keys: int, dtype: torch.dtype) -> torch.Tensor:
    ahead = torch.arange(keys, device=positions.device) > positions[..., None]
    return torch.zeros_like(ahead, dtype=dtype).masked_fill_(ahead, -torch.inf)


class _Paged:
    def __init__(self, cache: KVCache, slots: torch.Tensor, table: torch.Tensor) -> None:
        self._cache, self._table = cache, table
        self._pages, self._offsets = slots // PAGE_TOKENS, slots % PAGE_TOKENS
        self._dtype = cache.layers[0][0].dtype

    def _store(self, layer: int, *computed: torch.Tensor) -> list[torch.Tensor]:
        for stored, values in zip(self._cache.layers[layer], computed, strict=True):
            stored[self._pages, :, self._offsets] = values
        return self._cache.layers[layer]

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
            _mask(own, chunk.end, self._dtype) if chunk.start else None
            for chunk, own in zip(chunks, positions.split(self._lengths), strict=True)
        ]

    def __call__(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        stored, results = self._store(layer, k, v), []
        for own, pages, end, mask in zip(q.split(self._lengths), self._table, self._ends, self._masks, strict=True):
            # Each key head is a batch of its query heads. CUDA's efficient kernel takes no mask with fewer key heads.
            grouped = own.transpose(0, 1).unflatten(0, (k.shape[1], -1))
            gathered = (self._gather(each, pages[None, : pages_for(end)])[0, :, None, :end] for each in stored)
            keys, values = (each.expand(-1, grouped.shape[1], -1, -1) for each in gathered)
            result = F.scaled_dot_product_attention(grouped, keys, values, mask, is_causal=mask is None, scale=scale)
            results.append(result.flatten(0, 1).transpose(0, 1))
        return torch.cat(results)


class DecodeAttention(_Paged):
    def __init__(self, cache: KVCache, slots: torch.Tensor, positions: torch.Tensor, table: torch.Tensor) -> None:
        super().__init__(cache, slots, table)
        self._positions = positions
        self._mask = _mask(positions[:, None, None], table.shape[1] * PAGE_TOKENS, self._dtype)

    def __call__(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        keys, values = (self._gather(each, self._table) for each in self._store(layer, k, v))
        # The query heads that share a key head are treated as one short sequence, so the keys are read only once.
        grouped = q.contiguous().unflatten(1, (k.shape[1], -1))
        return F.scaled_dot_product_attention(grouped, keys, values, self._mask, scale=scale).flatten(1, 2)
