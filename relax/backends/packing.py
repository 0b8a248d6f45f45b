"""Lays sequences end to end without padding, holding each shared prefix once.

A group's prompt, a system prompt common to many groups, and the equal openings of responses are all just shared
prefixes. In sorted order a sequence shares the most with the one before it, so each adds only its own tail.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relax.sample import Batch, Ints

# A shared token is computed once, but attention holds its key and value for every sequence that reads it.
# Those are about this share of a token's activations.
SHARED_TOKEN_COST = 1 / 16
# One more pack costs about as much time as this share of a full pack's tokens.
PACK_COST = 1 / 16
# On a CPU, a larger micro-batch makes matrix products no faster, and only takes more memory.
CPU_PASS_TOKENS = 1280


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

    @property
    def reader_ends(self) -> Ints:
        """For each token, the end of the run of tokens that attend to it. That run begins at the token itself."""
        ends = np.empty(len(self.tokens), np.int64)
        for index, _ in self.tails:
            ends[self.paths[index]] = self.paths[index][-1] + 1
        return ends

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


def distinct_work(sequences: Sequence[Ints]) -> tuple[int, int]:
    """The tokens of one pack of all the sequences, and its pairs of a query and a key."""
    spans = [(shared, len(sequences[index])) for index, shared in _in_prefix_order(sequences)]
    return sum(end - start for start, end in spans), sum((end - start) * (end + start + 1) // 2 for start, end in spans)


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
    """Indices of the sequences in each pack. One that is over the budget by itself gets a pack of its own.

    The next pack computes again what its first sequence shares. So a pack ends between groups if that is cheaper.
    """
    order, packs, first = _in_prefix_order(sequences), list[list[int]](), 0
    while first < len(order):
        used, costs = float(len(sequences[order[first][0]])), []
        for index, shared in itertools.islice(order, first + 1, None):
            costs.append(shared + (max_tokens - used) * PACK_COST)
            used += len(sequences[index]) - shared + shared * SHARED_TOKEN_COST
            if used > max_tokens or len(costs) == max_sequences:
                count = len(costs) - int(np.argmin(costs[::-1]))
                break
        else:
            count = len(order) - first
        packs.append([index for index, _ in order[first : first + count]])
        first += count
    return packs
