"""Causal attention over a pack. Each sequence's tail, the tokens that it does not share, attends to all of it.

No mask is ever as large as the pack. On a GPU in half precision this is one call of variable-length flash attention;
elsewhere, tails of similar size are batched.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from relax.backends.packing import Pack

# Padding may multiply the work of a batch of tails by this factor, plus about the cost of one more call.
PADDING_FACTOR = 1.5
PADDING_ALLOWANCE = 4096


@dataclass(frozen=True)
class _Block:
    queries: torch.Tensor
    """[sequences, longest tail] indices into the pack. Padding points at a real token, and its result is dropped."""
    keys: torch.Tensor
    mask: torch.Tensor | None


def _similar_tails(pack: Pack) -> list[list[tuple[int, int]]]:
    blocks: list[list[tuple[int, int]]] = []
    needed = longest = 0
    for index, tail in sorted(pack.tails, key=lambda entry: -entry[1]):
        length = len(pack.paths[index])
        needed, longest = needed + tail * length, max(longest, length)
        padded = (len(blocks[-1]) + 1) * blocks[-1][0][1] * longest if blocks else np.inf
        if padded > PADDING_FACTOR * needed + PADDING_ALLOWANCE:
            blocks.append([])
            needed, longest = tail * length, length
        blocks[-1].append((index, tail))
    return blocks


class PackAttention:
    """Built once for a pack, and called by every layer with tensors of [tokens, heads, head size]."""

    def __init__(self, pack: Pack, device: torch.device | str, dtype: torch.dtype) -> None:
        self._pack, self._device, self._dtype = pack, torch.device(device), dtype

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        if self._device.type == "cuda" and _flash_works(self._device, self._dtype, query.shape[-1], value.shape[-1]):
            return self.flash(query, key, value, scale)
        return self.batched(query, key, value, scale)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    @functools.cached_property
    def _blocks(self) -> tuple[list[_Block], torch.Tensor]:
        """The blocks, and where each token of the pack lies in their joined results."""
        blocks, order, offset = [], np.empty(len(self._pack.tokens), np.int64), 0
        for members in _similar_tails(self._pack):
            paths = [self._pack.paths[index] for index, _ in members]
            height, width = members[0][1], max(map(len, paths))
            queries, keys = np.zeros((len(paths), height), np.int64), np.zeros((len(paths), width), np.int64)
            for row, (path, (_, tail)) in enumerate(zip(paths, members, strict=True)):
                queries[row, :tail], keys[row, : len(path)] = path[-tail:], path
                order[path[-tail:]] = offset + row * height + np.arange(tail)
            offset += queries.size
            shared = np.array([len(path) - tail for path, (_, tail) in zip(paths, members, strict=True)])
            mask = None
            if shared.any():
                last_visible = self._tensor(shared[:, None] + np.arange(height))[:, None, :, None]
                hidden = torch.arange(width, device=self._device) > last_visible
                mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
            blocks.append(_Block(self._tensor(queries), self._tensor(keys), mask))
        return blocks, self._tensor(order)

    def batched(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
        def take(source: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
            # Unlike indexing, index_select adds its gradient in a fixed order on the CPU.
            return source.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)

        # The only CUDA kernel that takes a mask in less than quadratic memory needs equal head counts.
        if query.is_cuda:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        blocks, order = self._blocks
        results = [
            F.scaled_dot_product_attention(
                take(query, block.queries),
                take(key, block.keys),
                take(value, block.keys),
                attn_mask=block.mask,
                is_causal=block.mask is None,
                scale=scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
            for block in blocks
        ]
        return torch.cat([result.transpose(1, 2).flatten(0, 1) for result in results]).index_select(0, order)

    @functools.cached_property
    def _ragged(self) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor, int, int]]:
        paths = [self._pack.paths[index] for index, _ in self._pack.tails]
        tails, lengths = [tail for _, tail in self._pack.tails], [len(path) for path in paths]
        tail_edges, path_edges = (self._tensor(np.cumsum([0, *sizes], dtype=np.int32)) for sizes in (tails, lengths))
        return self._tensor(np.concatenate(paths)), (tail_edges, path_edges, max(tails), max(lengths))

    def flash(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
        from torch.nn.attention.varlen import varlen_attn

        keys, layout = self._ragged
        key, value = key.index_select(0, keys), value.index_select(0, keys)
        result = varlen_attn(query.contiguous(), key, value, *layout, scale=scale, window_size=(-1, 0), enable_gqa=True)
        assert isinstance(result, torch.Tensor)
        return result


@functools.cache
def _flash_works(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """Tries the kernel once. It needs a recent torch and GPU, and must align a short tail with the end of its path."""
    if dtype == torch.float32:
        return False
    pack = Pack.of([np.arange(9), np.array([0, 1, 2, 3, 4, 20, 21])])
    attention, generator = PackAttention(pack, device, dtype), torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(len(pack.tokens), heads, size, generator=generator).to(device, dtype)
        for heads, size in ((4, key_size), (2, key_size), (2, value_size))
    )
    try:
        flash = attention.flash(query, key, value, None)
    except (ImportError, TypeError, ValueError, RuntimeError):
        return False
    return torch.allclose(flash, attention.batched(query, key, value, None), atol=0.05)
