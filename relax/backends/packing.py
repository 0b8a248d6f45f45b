"""Lays sequences end to end without padding, holding each shared prefix once.

A group's prompt, a system prompt common to many groups, and the equal openings of responses are all just shared
prefixes. In sorted order a sequence shares the most with the one before it, so each adds only its own tail.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relax.sample import Batch, Ints

# A shared token is computed once, but attention holds its key and value for every sequence that reads it.
# Those are about this share of a token's activations.
SHARED_TOKEN_COST = 1 / 16
# On a CPU, a larger micro-batch makes matrix products no faster, and only takes more memory.
CPU_PASS_TOKENS = 640


@dataclass(frozen=True)
class Pack:
    tokens: Ints
    positions: Ints
    paths: list[Ints]
    """For each sequence, in the order given: where its tokens lie in the pack."""
    tails: list[tuple[int, int]]
    """In pack order: a sequence's index, and how many tokens it added at the end of its path, which is never 0."""

    @classmethod
    def of(cls, sequences: Sequence[Ints]) -> "Pack":
        paths: list[Ints] = [np.empty(0, np.int64)] * len(sequences)
        tails, size, previous = [], 0, 0
        for index, shared in _in_prefix_order(sequences):
            added = len(sequences[index]) - shared
            paths[index] = np.concatenate([paths[previous][:shared], np.arange(size, size + added)])
            if added:
                tails.append((index, added))
            size, previous = size + added, index
        tokens = np.concatenate([sequences[index][-added:] for index, added in tails]).astype(np.int64)
        positions = np.concatenate([np.arange(len(paths[index]) - added, len(paths[index])) for index, added in tails])
        return cls(tokens, positions, paths, tails)

    def gather(self, per_token: Sequence[Ints]) -> Ints:
        """Lays out other per-token data of the sequences like the tokens."""
        return np.concatenate([per_token[i][len(self.paths[i]) - n : len(self.paths[i])] for i, n in self.tails])


def _in_prefix_order(sequences: Sequence[Ints]) -> list[tuple[int, int]]:
    """Each sequence's index, and the length of the prefix that it shares with the one before it."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(np.int32).tobytes())
    result = []
    previous: Ints = np.empty(0, np.int64)
    for index in order:
        result.append((index, _shared_length(previous, sequences[index])))
        previous = sequences[index]
    return result


def _shared_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def model_inputs(batch: Batch) -> list[Ints]:
    """Each trajectory's input tokens: all that come before its last target."""
    return [trajectory.tokens[: trajectory.targets[-1]] for trajectory in batch]


def bound_runs(batch: Batch, share_prefixes: bool) -> tuple[list[list[int]], list[Ints]]:
    """The runs of trajectories that must share a micro-batch, and for each a proxy sequence of the same cost."""
    runs: list[list[int]] = []
    proxies: list[Ints] = []
    for index, sequence in enumerate(model_inputs(batch)):
        if runs and batch[index].bound:
            runs[-1].append(index)
            shared = _shared_length(proxies[-1], sequence) if share_prefixes else 0
            proxies[-1] = np.concatenate([proxies[-1], sequence[shared:]])
        else:
            runs.append([index])
            proxies.append(sequence)
    return runs, proxies


def runs_per_micro_batch(runs: list[list[int]], max_sequences: int | None) -> int | None:
    return max_sequences and max(1, max_sequences // max(map(len, runs), default=1))


def split(sequences: Sequence[Ints], max_tokens: int, max_sequences: int | None = None) -> list[list[int]]:
    """Indices of the sequences in each pack. One that is over the budget by itself gets a pack of its own."""
    packs: list[list[int]] = []
    used = 0.0
    for index, shared in _in_prefix_order(sequences):
        length = len(sequences[index])
        used += length - shared + shared * SHARED_TOKEN_COST
        if not packs or used > max_tokens or len(packs[-1]) == max_sequences:
            packs.append([])
            used = length
        packs[-1].append(index)
    return packs
