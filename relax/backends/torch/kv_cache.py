"""The memory of the paged KV cache."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from relax.backends.torch.pages import PAGE_TOKENS
from relax.backends.torch.routing import recording

Shapes = Sequence[tuple[torch.Size, ...]]
"""For each layer, the shapes of one token's key and value. A delta net has neither."""


def page_bytes(shapes: Shapes, dtype: torch.dtype) -> int:
    return PAGE_TOKENS * dtype.itemsize * sum(shape.numel() for layer in shapes for shape in layer)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros, since a NaN in unused memory would spread through attention even if masked."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    untouched = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)  # It takes no memory until written.
    with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
        untouched.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(untouched, dtype=dtype).view(shape)


class KVCache:
    def __init__(
        self, shapes: Shapes, pages: int, dtype: torch.dtype, device: torch.device, routed: Any = None
    ) -> None:
        """`routed`: the model, if the experts that it chooses for each token are to be kept too."""
        self.pages, self.dtype, self.device, self._routed = pages, dtype, device, routed
        self.layers = [[_zeros((pages, heads, PAGE_TOKENS, size), dtype, device) for heads, size in x] for x in shapes]
        """For each layer, its keys and its values."""
        self.experts: torch.Tensor | None = None
        """[pages * tokens in a page, layers, top k]"""

    @property
    def tensors(self) -> list[torch.Tensor]:
        """All that it holds, each indexed by page."""
        experts = [] if self.experts is None else [self.experts.unflatten(0, (self.pages, -1))]
        return [tensor for layer in self.layers for tensor in layer] + experts

    def copy_pages(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            sources, targets = torch.tensor(pairs, device=self.device).T
            for tensor in self.tensors:
                tensor[targets] = tensor[sources]

    @contextmanager
    def recording_experts(self, slots: torch.Tensor) -> Iterator[None]:
        if self._routed is None:
            yield
            return
        with recording(self._routed) as layers:
            yield
        chosen = torch.stack(layers, 1).to(torch.int16)
        if self.experts is None:
            self.experts = _zeros((self.pages * PAGE_TOKENS, *chosen.shape[1:]), torch.int16, self.device)
        self.experts.index_copy_(0, slots, chosen)
