"""Runs the model for the responses in progress, and keeps their keys and values."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from relax.backends.packing import Pack
from relax.backends.protocols import Request
from relax.backends.torch.native.step import NativeStep
from relax.backends.torch.network import Network
from relax.backends.torch.routing import recording
from relax.backends.torch.vision import Vision
from relax.sample import Ints


@dataclass(eq=False)
class Row:
    """One response in progress."""

    request: Request
    rng: random.Random
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    experts: list[Ints] = field(default_factory=list)
    watched: tuple[float, ...] = ()
    version: int = 0
    finish: Literal["stop", "length", "abort"] | None = None

    @property
    def length(self) -> int:
        return len(self.request.tokens) + len(self.tokens)

    @property
    def max_length(self) -> int:
        return len(self.request.tokens) + self.request.sampling.max_new_tokens


class Decoder(Protocol):
    rows: list[Row]

    def fits(self, count: int, length: int) -> bool:
        """Whether the cache may hold this many rows of this length."""
        ...

    def prefill(self, rows: list[Row]) -> torch.Tensor:
        """Reads the prompts of new rows, and returns the logits of their first tokens."""
        ...

    def decode(self) -> torch.Tensor:
        """Reads the last token of each of `rows`, and returns the logits of the next."""
        ...

    def drop_finished(self) -> None: ...

    def release(self) -> None:
        """Forgets all rows, and frees the cache."""
        ...


class PackedDecoder:
    """The cache is one slot a row, written in place. Live rows fill the first slots, so attention reads a view."""

    def __init__(self, network: Network, max_bytes: float, record_experts: bool) -> None:
        self._network, self._record_experts = network, record_experts
        token_bytes = sum(key.numel() + value.numel() for key, value in network.cache_shapes) * network.dtype.itemsize
        self._max_tokens = max_bytes / token_bytes
        self._native = NativeStep.of(network.model) if network.fused else None
        self.release()

    def release(self) -> None:
        self.rows: list[Row] = []
        self._slots = self._length = 0
        self._cache = [[self._blank(shape) for shape in layer] for layer in self._network.cache_shapes]

    def _blank(self, shape: torch.Size) -> torch.Tensor:
        # The cache starts as zeros, since a NaN in uninitialised memory would spread through attention even if masked.
        size = (self._slots, shape[0], self._length, shape[1])
        return torch.zeros(size, dtype=self._network.dtype, device=self._network.device)

    def fits(self, count: int, length: int) -> bool:
        return count * length <= self._max_tokens

    def _reserve(self, rows: list[Row]) -> None:
        count, length = len(rows), max(row.max_length for row in rows)
        if count <= self._slots and length <= self._length:
            return
        # Growing in large strides keeps a stream of arrivals from copying the cache each time.
        ample = max(self._slots, 1 << (count - 1).bit_length()), max(self._length, -(-length // 32) * 32)
        self._slots, self._length = ample if self.fits(*ample) else (count, length)
        live, used = len(self.rows), max((row.length for row in self.rows), default=0)
        for layer, shapes in zip(self._cache, self._network.cache_shapes, strict=True):
            for which, shape in enumerate(shapes):
                grown = self._blank(shape)
                grown[:live, :, :used] = layer[which][:live, :, :used]
                layer[which] = grown

    @contextmanager
    def _recording_experts(self, rows: list[Row], places: list[Any]) -> Iterator[None]:
        if not self._record_experts:
            yield
            return
        with recording(self._network.model) as layers:
            yield
        chosen = torch.stack(layers, 1).to(torch.int16).cpu().numpy()
        for row, place in zip(rows, places, strict=True):
            row.experts.append(chosen[place])

    def prefill(self, rows: list[Row]) -> torch.Tensor:
        self._reserve(self.rows + rows)
        network, pack = self._network, Pack.of([np.asarray(row.request.tokens) for row in rows])
        longest = max(map(len, pack.paths))
        sources = network.tensor([np.pad(path, (0, longest - len(path))) for path in pack.paths])
        slots = slice(len(self.rows), len(self.rows) + len(rows))

        def store(layer: int, *computed: torch.Tensor) -> None:
            for cache, values in zip(self._cache[layer], computed, strict=True):
                copies = values.index_select(0, sources.flatten()).unflatten(0, sources.shape)
                cache[slots, :, :longest] = copies.transpose(1, 2)

        ends, of_row = np.unique([path[-1] for path in pack.paths], return_inverse=True)
        with self._recording_experts(rows, pack.paths):
            hidden = network.hidden_of_pack(pack, ends, store)
        self.rows += rows
        return network.head(hidden)[network.tensor(of_row)]

    def decode(self) -> torch.Tensor:
        network, count = self._network, len(self.rows)
        tokens, positions = [row.tokens[-1] for row in self.rows], [row.length - 1 for row in self.rows]
        if self._native:
            first: dict[int, int] = {}
            leaders = [first.setdefault(id(row.request), slot) for slot, row in enumerate(self.rows)]
            places = network.tensor([positions, leaders, [len(row.request.tokens) for row in self.rows]])
            return self._native(network.tensor(tokens), places, self._cache)
        span, at, slots = max(positions) + 1, network.tensor(positions), network.tensor(range(count))
        ahead = torch.arange(span, device=network.device) > at[:, None, None, None]
        mask = torch.zeros_like(ahead, dtype=network.dtype).masked_fill_(ahead, -torch.inf)

        def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> torch.Tensor:
            keys, values = self._cache[layer]
            keys[slots, :, at], values[slots, :, at] = k, v
            # The query heads that share a key head are treated as one short sequence, so the cache is read only once.
            grouped = q.contiguous().unflatten(1, (k.shape[1], -1))
            keys, values = keys[:count, :, :span], values[:count, :, :span]
            return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)

        with self._recording_experts(self.rows, [[slot] for slot in range(count)]):
            return network.head(network.hidden(tokens, positions, attend, range(count)))

    def drop_finished(self) -> None:
        live = sum(not row.finish for row in self.rows)
        holes = [slot for slot in range(live) if self.rows[slot].finish]
        movers = [slot for slot in range(live, len(self.rows)) if not self.rows[slot].finish]
        for hole, mover in zip(holes, movers, strict=True):
            row = self.rows[hole] = self.rows[mover]
            for cache in (cache for layer in self._cache for cache in layer):
                cache[hole, :, : row.length] = cache[mover, :, : row.length]
        del self.rows[live:]


@dataclass
class _Cohort:
    rows: list[Row]
    cache: dict[str, Any] = field(default_factory=dict)
    offsets: torch.Tensor | None = None


class PlainDecoder:
    """For any architecture: each prompt's rows decode in lockstep, through the model's own forward and cache."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.release()

    def release(self) -> None:
        self.rows: list[Row] = []
        self._cohorts: list[_Cohort] = []

    def fits(self, count: int, length: int) -> bool:
        return True

    def _run(self, cohort: _Cohort) -> torch.Tensor:
        network, rows, cache = self._network, cohort.rows, cohort.cache
        if network.vision:
            return self._run_with_images(cohort, network.vision)
        if cache:
            tokens = [row.tokens[-1:] for row in rows]
        else:  # This is the prefill, or the model returns no cache. Finished rows are only padded.
            width = max(len(row.tokens) for row in rows)
            tokens = [row.request.tokens + row.tokens + [0] * (width - len(row.tokens)) for row in rows]
        output = network.model(input_ids=network.tensor(tokens), use_cache=True, logits_to_keep=1, **cache)
        cache.update(
            [(name, output[name]) for name in ("cache", "past_key_values", "cache_params") if name in output][:1]
        )
        return output.logits[[not row.finish for row in rows], -1]

    def _run_with_images(self, cohort: _Cohort, vision: Vision) -> torch.Tensor:
        """The prompt and its images are read once, and the cache is then copied for each row."""
        network, rows, request = self._network, cohort.rows, cohort.rows[0].request
        if cohort.cache:
            vision.offsets = cohort.offsets
            output = network.model(input_ids=network.tensor([row.tokens[-1:] for row in rows]), **cohort.cache)
            return output.logits[[not row.finish for row in rows], -1]
        ids = network.tensor([request.tokens])
        output = network.model(input_ids=ids, use_cache=True, logits_to_keep=1, **vision.inputs(ids, request.images))
        output.cache.reorder_cache(network.tensor([0] * len(rows)))
        cohort.cache, cohort.offsets = {"cache": output.cache, "use_cache": True}, vision.offsets
        return output.logits[:, -1].expand(len(rows), -1)

    def prefill(self, rows: list[Row]) -> torch.Tensor:
        by_request: dict[int, list[Row]] = {}
        for row in rows:
            by_request.setdefault(id(row.request), []).append(row)
        cohorts = [_Cohort(members) for members in by_request.values()]
        self._cohorts += cohorts
        self.rows += rows
        return torch.cat([self._run(cohort) for cohort in cohorts])

    def decode(self) -> torch.Tensor:
        return torch.cat([self._run(cohort) for cohort in self._cohorts])

    def drop_finished(self) -> None:
        self.rows = [row for row in self.rows if not row.finish]
        self._cohorts = [cohort for cohort in self._cohorts if not all(row.finish for row in cohort.rows)]
