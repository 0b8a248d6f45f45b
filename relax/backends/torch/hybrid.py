"""The kernels of a model with delta nets. In the engine, each row carries its state beside its pages."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from relax.backends.delta_net.layer import delta_net
from relax.backends.delta_net.recurrence import Inputs, PackRecurrence, Recur, Runs, State
from relax.backends.packing import Pack
from relax.backends.torch.decoding import Row
from relax.backends.torch.kernels import Attend, Kernels
from relax.backends.torch.kv_cache import KVCache
from relax.backends.torch.paged_attention import DecodeAttention
from relax.backends.torch.scheduler import Chunk


@dataclass(frozen=True)
class Mixers:
    """An `Attend` that also serves the delta nets."""

    attend: Attend
    recur: Recur

    def __call__(self, *arguments: Any, **options: Any) -> torch.Tensor:
        return self.attend(*arguments, **options)


def _forward(module: Any, own: Callable[..., Any], hidden_states: torch.Tensor, **options: Any) -> torch.Tensor:
    if "relax_attend" not in options:
        return own(hidden_states, **options)
    return delta_net(module, hidden_states[0], options["relax_attend"].recur)[None]


def _advance(runs: Runs, groups: list[list[Row]], layer: int, inputs: Inputs) -> torch.Tensor:
    """The rows of a group have the same tokens. They may share a state, since none is ever changed in place."""
    empty = State.empty(inputs)
    output, state = runs(inputs, State.join([rows[0].states.get(layer, empty) for rows in groups]))
    for rows, recent, memory in zip(groups, state.recent.split(1), state.memory.split(1), strict=True):
        for row in rows:
            row.states[layer] = State(recent, memory)
    return output


class HybridKernels(Kernels):
    def __init__(self, model: Any, decode_attention: type[DecodeAttention]) -> None:
        super().__init__(model)
        self.decode_attention = decode_attention
        for layer in model.get_decoder().layers:
            if module := getattr(layer, "linear_attn", None):
                module.forward = partial(_forward, module, module.forward)

    def pack_attention(self, pack: Pack) -> Attend:
        return Mixers(super().pack_attention(pack), PackRecurrence(pack, self.model.device))

    def prefill_attention(
        self, cache: KVCache, slots: torch.Tensor, positions: torch.Tensor, chunks: list[Chunk]
    ) -> Attend:
        runs = Runs([len(chunk.tokens) for chunk in chunks], cache.device)
        recur = partial(_advance, runs, [chunk.rows for chunk in chunks])
        return Mixers(super().prefill_attention(cache, slots, positions, chunks), recur)

    def _decoding(self, attend: Attend, rows: list[Row]) -> Attend:
        return Mixers(attend, partial(_advance, Runs([1] * len(rows), self.model.device), [[row] for row in rows]))
