"""Grouped-query attention and multi-head latent attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from relax.backends.megatron.blocks.pieces import Piece, Shard, Source, WeightMap, columns, rows, whole

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_share: float = 1.0
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False
    """The query projection also gives a gate for each head's output."""
    sinks: bool = False
    """Each head has a learned logit that takes a share of its softmax."""
    window: int | None = None

    @classmethod
    def of(cls, config: Any, **features: Any) -> Attention:
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(config.num_attention_heads, config.num_key_value_heads, head_dim, **features)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share)

    @property
    def split_sizes(self) -> dict[str, int]:
        return {f"the {self.heads} attention heads": self.heads}

    def key_value_fault(self, ranks: int) -> str | None:
        """A tensor-parallel rank holds whole key-value heads, or an equal part of one."""
        if self.kv_heads % ranks and ranks % self.kv_heads:
            return f"is neither a divisor nor a multiple of the {self.kv_heads} key-value heads"
        key_rows = self.kv_heads * self.head_dim
        return f"does not divide the {key_rows} rows of the key projection" if key_rows % ranks else None

    @property
    def cached_values(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    @property
    def attended_values(self) -> int:
        """How many a query multiplies for each token that it attends to."""
        return 2 * self.heads * self.head_dim

    @property
    def activations(self) -> int:
        return 3 * ((1 + self.gated) * self.heads + self.kv_heads) * self.head_dim

    def parameters(self, hidden: int) -> int:
        qkv = ((1 + self.gated) * self.heads + 2 * self.kv_heads) * self.head_dim
        extras = 2 * self.head_dim * self.qk_norm + self.heads * self.sinks
        return qkv * (hidden + self.qkv_bias) + hidden * (self.heads * self.head_dim + self.output_bias) + extras

    def weights(self, prefix: str, shard: Shard) -> WeightMap:
        prefix += "self_attn."
        return {
            "linear_qkv.weight": self._qkv(prefix, "weight", shard),
            "linear_qkv.bias": self._qkv(prefix, "bias", shard),
            "linear_proj.weight": columns(prefix + "o_proj.weight", shard, self.heads * self.head_dim),
            "linear_proj.bias": whole(prefix + "o_proj.bias"),
            "q_layernorm.weight": whole(prefix + "q_norm.weight"),
            "k_layernorm.weight": whole(prefix + "k_norm.weight"),
            "core_attention.sinks": rows(prefix + "sinks", shard, self.heads),
        }

    def _qkv(self, prefix: str, kind: str, shard: Shard) -> Source:
        """Megatron's rows are grouped by key-value head: its queries, their gates, its key, and its value.

        Ranks that share a key-value head each have one such group, with a part of the key's rows and of the value's.
        """
        groups, per_head = max(self.kv_heads // shard.ranks, 1), 1 + self.gated
        query_rows, key_rows = per_head * self.heads * self.head_dim, self.kv_heads * self.head_dim
        queries, keys = (count // (shard.ranks * groups) for count in (query_rows, key_rows))

        def span(start: int, size: int) -> Callable[[Tensor], Tensor]:
            return lambda local: local.unflatten(0, (groups, -1)).narrow(1, start, size)

        def by_head(local: Tensor) -> Tensor:  # In a checkpoint, each head's gate follows its own query.
            return span(0, queries)(local).unflatten(1, (per_head, -1, self.head_dim)).transpose(1, 2)

        return Source(
            [
                Piece(f"{prefix}q_proj.{kind}", (shard.of(query_rows),), by_head),
                Piece(f"{prefix}k_proj.{kind}", (shard.of(key_rows),), span(queries, keys)),
                Piece(f"{prefix}v_proj.{kind}", (shard.of(key_rows),), span(queries + keys, keys)),
            ]
        )


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    query_rank: int | None
    kv_rank: int
    plain_dim: int
    """The part of a query and a key that is not rotated."""
    rotary_dim: int
    value_dim: int
    interleaved: bool
    """RoPE pairs neighbouring dimensions, instead of the two halves."""
    scale: float

    @property
    def key_dim(self) -> int:
        return self.plain_dim + self.rotary_dim

    @property
    def split_sizes(self) -> dict[str, int]:
        return {f"the {self.heads} attention heads": self.heads}

    @property
    def cached_values(self) -> int:
        return self.kv_rank + self.rotary_dim

    @property
    def attended_values(self) -> int:
        return self.heads * (self.key_dim + self.value_dim)

    @property
    def activations(self) -> int:
        return 3 * self.attended_values

    def parameters(self, hidden: int) -> int:
        queries = self.heads * self.key_dim
        query = self.query_rank * (hidden + 1 + queries) if self.query_rank else hidden * queries
        key_value = hidden * self.cached_values + self.kv_rank * (1 + self.heads * (self.plain_dim + self.value_dim))
        return query + key_value + hidden * self.heads * self.value_dim

    def weights(self, prefix: str, shard: Shard) -> WeightMap:
        prefix += "self_attn."
        latents = "q_a_proj.weight", "q_a_layernorm.weight", "kv_a_proj_with_mqa.weight", "kv_a_layernorm.weight"
        by_head = {"q_proj": self.key_dim, "q_b_proj": self.key_dim, "kv_b_proj": self.plain_dim + self.value_dim}
        return {
            **{name: whole(prefix + name, is_partial=True) for name in latents},
            **{f"{name}.weight": rows(f"{prefix}{name}.weight", shard, self.heads * n) for name, n in by_head.items()},
            "o_proj.weight": columns(prefix + "o_proj.weight", shard, self.heads * self.value_dim),
        }
