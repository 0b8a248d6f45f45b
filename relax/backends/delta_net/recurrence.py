"""The part of a delta net that depends on earlier tokens: its short convolution, and then its scan."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from relax.backends.delta_net.scan import Scan, Tokens
from relax.backends.packing import Pack
from relax.sample import Ints


class Inputs(NamedTuple):
    mixed: torch.Tensor
    """[tokens, key heads, channels]: a head's query, its key, and the values of the value heads that share them."""
    log_decay: torch.Tensor
    """[tokens, value heads]"""
    beta: torch.Tensor
    filters: torch.Tensor
    """[key heads, channels, kernel]"""
    key_dim: int

    def select(self, places: torch.Tensor) -> "Inputs":
        mixed, log_decay, beta = (each.index_select(0, places) for each in self[:3])
        return self._replace(mixed=mixed, log_decay=log_decay, beta=beta)


class State(NamedTuple):
    """Where some sequences stand in one layer."""

    recent: torch.Tensor
    """[sequences, kernel - 1, key heads, channels]: the convolution's last inputs."""
    memory: torch.Tensor

    @classmethod
    def empty(cls, inputs: Inputs) -> "State":
        """Of one sequence."""
        (heads, channels, kernel), value_heads = inputs.filters.shape, inputs.beta.shape[1]
        memory = 1, value_heads, inputs.key_dim, (channels - 2 * inputs.key_dim) * heads // value_heads
        return cls(inputs.mixed.new_zeros(1, kernel - 1, heads, channels), inputs.log_decay.new_zeros(memory))

    @classmethod
    def join(cls, states: Sequence["State"]) -> "State":
        return cls(*map(torch.cat, zip(*states, strict=True)))


Recur = Callable[[int, Inputs], torch.Tensor]
"""Takes a layer's index and its inputs, and returns [tokens, value heads, value size]."""


class Runs:
    """Advances several sequences, each by a run of tokens. The runs lie end to end."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self._device, self._scan = list(lengths), device, Scan(lengths, device)
        self._layouts: dict[int, list[torch.Tensor]] = {}

    def _layout(self, past: int) -> list[torch.Tensor]:
        """An order that puts each run behind its `past` recent inputs, and where its outputs and its end then lie."""
        if past not in self._layouts:
            order, outputs, ends, first = [], [], [], past * len(self._lengths)
            for run, (start, length) in enumerate(zip(np.cumsum([0, *self._lengths]), self._lengths, strict=False)):
                order += [past * run + np.arange(past), first + start + np.arange(length)]
                outputs.append(start + past * run + np.arange(length))
                ends.append(start + past * run + length + np.arange(past))
            self._layouts[past] = [torch.from_numpy(np.concatenate(x)).to(self._device) for x in (order, outputs, ends)]
        return self._layouts[past]

    def __call__(self, inputs: Inputs, state: State) -> tuple[torch.Tensor, State]:
        past, value_heads = state.recent.shape[1], inputs.beta.shape[1]
        order, outputs, ends = self._layout(past)
        padded = torch.cat([state.recent.flatten(0, 1), inputs.mixed]).index_select(0, order)
        convolved = F.conv1d(padded.flatten(1).T, inputs.filters.flatten(0, 1)[:, None], groups=padded[0].numel())
        mixed = F.silu(convolved.T.index_select(0, outputs)).view_as(inputs.mixed)
        query, key, value = mixed.tensor_split([inputs.key_dim, 2 * inputs.key_dim], -1)
        query, key = (each.repeat_interleave(value_heads // each.shape[1], 1) for each in (query, key))
        tokens = Tokens(query, key, value.reshape(len(value), value_heads, -1), inputs.log_decay, inputs.beta)
        output, memory = self._scan(tokens, state.memory)
        return output, State(padded.index_select(0, ends).view_as(state.recent), memory)


class PackRecurrence:
    """A pack is a forest of shared prefixes. Each run between two forks starts from the state of the run before it.

    All the runs at one depth go through together. Tokens that no sequence has get zeros.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._levels: list[tuple[Runs, torch.Tensor, torch.Tensor]] = []
        levels = _runs_by_depth(pack)
        for level in levels:
            parents, runs = zip(*level, strict=True)
            indices = (torch.from_numpy(each).to(device) for each in (np.array(parents), np.concatenate(runs)))
            self._levels.append((Runs(list(map(len, runs)), device), next(indices), next(indices)))
        self._places = torch.cat([places for *_, places in self._levels])

    def __call__(self, layer: int, inputs: Inputs) -> torch.Tensor:
        state, outputs = State.empty(inputs), []
        for runs, parents, places in self._levels:
            output, state = runs(inputs.select(places), State(*(each.index_select(0, parents) for each in state)))
            outputs.append(output)
        joined = torch.cat(outputs)
        return joined.new_zeros(len(inputs.mixed), *joined.shape[1:]).index_copy(0, self._places, joined)


def _runs_by_depth(pack: Pack) -> list[list[tuple[int, Ints]]]:
    """For each run: the index of the run before it, in the level above, and its own tokens."""
    tails = [(pack.paths[index], tail) for index, tail in pack.tails]
    forks = [path[-tail - 1] for path, tail in tails if tail < len(path)]
    levels: list[list[tuple[int, Ints]]] = []
    ending_at: dict[int, tuple[int, int]] = {}
    for path, tail in tails:
        own = path[-tail:]
        depth, parent = ending_at[path[-tail - 1]] if tail < len(path) else (0, 0)
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.isin(own[:-1], forks)) + 1), tail]):
            if depth == len(levels):
                levels.append([])
            levels[depth].append((parent, own[start:stop]))
            depth, parent = ending_at[own[stop - 1]] = depth + 1, len(levels[depth]) - 1
    return levels
