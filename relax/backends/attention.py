"""Causal attention over a pack. Each sequence's tail, the tokens that it does not share, attends to all of it.

No mask is ever as large as the pack. On a GPU in half precision this is one call of variable-length flash attention;
elsewhere, tails of similar size are batched. Under a sliding window, a tail is cut into runs that each see few keys.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from relax.backends.packing import Pack
from relax.sample import Ints

# Padding may multiply the work of a batch of tails by this factor, plus about the cost of one more call.
PADDING_FACTOR = 1.5
PADDING_ALLOWANCE = 4096
SHORTEST_RUN = 64
# Attention kernels want a head size that is a multiple of this.
ALIGNMENT = 8

Span = tuple[Ints, int]
"""Where some keys lie, in order, and how many of the last are also the queries."""


@dataclass(frozen=True)
class _Block:
    queries: torch.Tensor
    """[sequences, longest tail] indices into the pack. Padding points at a real token, and its result is dropped."""
    keys: torch.Tensor
    mask: torch.Tensor | None


def causal_mask(positions: torch.Tensor, keys: int, dtype: torch.dtype, window: int | None, sink: bool) -> torch.Tensor:
    """Additive, with one more dimension than `positions`, for the keys. A sink is one more key, before the others."""
    behind = positions[..., None] - torch.arange(keys, device=positions.device)
    hidden = F.pad((behind < 0) | (behind >= window) if window else behind < 0, (int(sink), 0))
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _spans(pack: Pack, window: int | None) -> list[Span]:
    tails = [(pack.paths[index], tail) for index, tail in pack.tails]
    if window is None:
        return tails
    run = max(window, SHORTEST_RUN)
    return [
        (path[max(0, start - window + 1) : start + run], min(run, len(path) - start))
        for path, tail in tails
        for start in range(len(path) - tail, len(path), run)
    ]


def _similar(spans: list[Span]) -> list[list[Span]]:
    blocks: list[list[Span]] = []
    needed = longest = 0
    for path, tail in sorted(spans, key=lambda span: -span[1]):
        needed, longest = needed + tail * len(path), max(longest, len(path))
        padded = (len(blocks[-1]) + 1) * blocks[-1][0][1] * longest if blocks else np.inf
        if padded > PADDING_FACTOR * needed + PADDING_ALLOWANCE:
            blocks.append([])
            needed, longest = tail * len(path), len(path)
        blocks[-1].append((path, tail))
    return blocks


def _blocks(
    pack: Pack, device: torch.device, dtype: torch.dtype, window: int | None, sink: bool
) -> tuple[list[_Block], torch.Tensor]:
    """The blocks, and where each token of the pack lies in their joined results."""
    tensor = functools.partial(torch.as_tensor, device=device)
    blocks, order, offset = [], np.empty(len(pack.tokens), np.int64), 0
    for spans in _similar(_spans(pack, window)):
        height, width = spans[0][1], max(len(path) for path, _ in spans)
        queries, keys = np.zeros((len(spans), height), np.int64), np.zeros((len(spans), sink + width), np.int64)
        for row, (path, tail) in enumerate(spans):
            queries[row, :tail], keys[row, sink : sink + len(path)] = path[-tail:], path + sink
            order[path[-tail:]] = offset + row * height + np.arange(tail)
        offset += queries.size
        shared = np.array([len(path) - tail for path, tail in spans])
        mask = None
        if shared.any() or sink or width > (window or width):
            own = tensor(np.minimum(shared[:, None] + np.arange(height), width - 1))[:, None]
            mask = causal_mask(own, width, dtype, window, sink)
        blocks.append(_Block(tensor(queries), tensor(keys), mask))
    return blocks, tensor(order)


def _ragged(
    pack: Pack, device: torch.device, sink: bool
) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor, int, int]]:
    tensor = functools.partial(torch.as_tensor, device=device)
    paths = [np.pad(pack.paths[index] + sink, (int(sink), 0)) for index, _ in pack.tails]
    tails, lengths = [tail for _, tail in pack.tails], [len(path) for path in paths]
    tail_edges, path_edges = (tensor(np.cumsum([0, *sizes], dtype=np.int32)) for sizes in (tails, lengths))
    return tensor(np.concatenate(paths)), (tail_edges, path_edges, max(tails), max(lengths))


def with_sink_logits(query: torch.Tensor, sinks: torch.Tensor, scale: float) -> torch.Tensor:
    """A sink is computed as one more key, through one more dimension. There, a query holds its head's logit."""
    logits = F.pad((sinks / scale).to(query.dtype)[:, None], (0, ALIGNMENT - 1))
    return torch.cat([query, logits.expand(len(query), -1, -1)], 2)


def with_sink_key(key: torch.Tensor, value: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Puts that key first along `dim`, with a value of 0."""
    key, value = F.pad(key, (0, ALIGNMENT)), F.pad(value, (0, ALIGNMENT))
    sink_key, sink_value = (torch.zeros_like(each.narrow(dim, 0, 1)) for each in (key, value))
    sink_key[..., -ALIGNMENT] = 1
    return torch.cat([sink_key, key], dim), torch.cat([sink_value, value], dim)


class PackAttention:
    """Built once for a pack, and called by every layer with tensors of [tokens, heads, head size]."""

    def __init__(self, pack: Pack, device: torch.device | str, dtype: torch.dtype) -> None:
        self._pack, self._device, self._dtype = pack, torch.device(device), dtype
        # These hold no reference to self, so the masks are freed with it, without a garbage collection.
        self._blocks = functools.cache(functools.partial(_blocks, pack, self._device, dtype))
        self._ragged = functools.cache(functools.partial(_ragged, pack, self._device))

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        size, sink = value.shape[2], sinks is not None
        if sinks is not None:
            scale = scale or query.shape[2] ** -0.5
            query, (key, value) = with_sink_logits(query, sinks, scale), with_sink_key(key, value, 0)
        if value.shape[2] < key.shape[2]:  # The fused kernels need values as wide as the keys.
            value = F.pad(value, (0, key.shape[2] - value.shape[2]))
        on_gpu = self._device.type == "cuda" and not (window and sink)  # Flash attention's window would hide the sink.
        flash = on_gpu and _flash_works(self._device, self._dtype, key.shape[2], value.shape[2])
        return (self.flash if flash else self.batched)(query, key, value, scale, window, sink=sink)[..., :size]

    def batched(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None = None,
        *,
        sink: bool = False,
    ) -> torch.Tensor:
        def take(source: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
            # Unlike indexing, index_select adds its gradient in a fixed order on the CPU.
            return source.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)

        # The only CUDA kernel that takes a mask in less than quadratic memory needs equal head counts.
        if query.is_cuda:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        blocks, order = self._blocks(window, sink)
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

    def flash(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None = None,
        *,
        sink: bool = False,
    ) -> torch.Tensor:
        from torch.nn.attention.varlen import varlen_attn

        (keys, layout), reach = self._ragged(sink), (window - 1 if window else -1, 0)
        key, value = key.index_select(0, keys), value.index_select(0, keys)
        result = varlen_attn(query.contiguous(), key, value, *layout, scale=scale, window_size=reach, enable_gqa=True)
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
        flash = [attention.flash(query, key, value, None, window) for window in (None, 4)]
    except (ImportError, TypeError, ValueError, RuntimeError):
        return False
    expected = [attention.batched(query, key, value, None, window) for window in (None, 4)]
    return torch.allclose(torch.cat(flash), torch.cat(expected), atol=0.05)
