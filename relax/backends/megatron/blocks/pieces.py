"""The vocabulary of weight maps.

A `Piece` pairs a block of a Hugging Face tensor with a view of a local one. Loading copies one way and exporting the
other, so the two cannot disagree. Adam's moments, which have the parameters' shapes, travel the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

EVERYTHING = slice(None)


class Shard(NamedTuple):
    """A rank's place among those that split a matrix."""

    rank: int = 0
    ranks: int = 1

    def of(self, size: int, start: int = 0) -> slice:
        return slice(start + self.rank * size // self.ranks, start + (self.rank + 1) * size // self.ranks)


@dataclass(frozen=True)
class Piece:
    name: str
    """The tensor's name on disk."""
    block: tuple[Any, ...] = (EVERYTHING,)
    view: Callable[[Tensor], Tensor] = lambda local: local
    """It has the block's elements in the block's order, though its dimensions may be split further."""


@dataclass(frozen=True)
class Source:
    """What one local parameter is made of."""

    pieces: list[Piece]
    is_replicated: bool = False
    is_partial: bool = False
    """Each tensor-parallel rank gets only a part of its gradient, and Megatron does not know to add them up."""
    is_expert: bool = False


WeightMap = dict[str, Source]
"""By the parameter's name in its Megatron module."""


def whole(name: str, *, is_partial: bool = False) -> Source:
    return Source([Piece(name)], is_replicated=True, is_partial=is_partial)


def rows(name: str, shard: Shard, count: int) -> Source:
    return Source([Piece(name, (shard.of(count),))])


def columns(name: str, shard: Shard, count: int) -> Source:
    return Source([Piece(name, (EVERYTHING, shard.of(count)))])


def joined(shard: Shard, *sections: tuple[str, int, int]) -> Source:
    """The rank's share of each section, one after another. A section is a name, a first row and a number of rows."""

    def span(start: int, size: int) -> Callable[[Tensor], Tensor]:
        return lambda local: local[start : start + size]

    pieces, filled = [], 0
    for name, first, count in sections:
        pieces.append(Piece(name, (shard.of(count, first),), span(filled, count // shard.ranks)))
        filled += count // shard.ranks
    return Source(pieces)
