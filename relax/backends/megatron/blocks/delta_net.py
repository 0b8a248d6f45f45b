"""The gated delta net: linear attention with a state of a fixed size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from relax.backends.megatron.blocks.pieces import Shard, WeightMap, columns, joined, rows, whole


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int
    fused: bool
    """The input has two projections, each ordered by key head, instead of four."""
    cached_values = attended_values = 0

    @classmethod
    def of(cls, config: Any, *, fused: bool) -> DeltaNet:
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        return cls(*heads, *sizes, config.linear_conv_kernel_dim, fused)

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution, which runs over queries, keys and values."""
        return 2 * self.keys + self.values

    @property
    def projections(self) -> dict[str, int]:
        """The number of rows of each input projection."""
        if self.fused:
            return {"in_proj_qkvz": self.channels + self.values, "in_proj_ba": 2 * self.value_heads}
        gates = dict.fromkeys(("in_proj_b", "in_proj_a"), self.value_heads)
        return {"in_proj_qkv": self.channels, "in_proj_z": self.values, **gates}

    @property
    def split_sizes(self) -> dict[str, int]:
        return {f"the delta net's {self.key_heads} key heads": self.key_heads}

    @property
    def activations(self) -> int:
        return 3 * self.channels + 5 * self.values

    def parameters(self, hidden: int) -> int:
        matrices = hidden * (sum(self.projections.values()) + self.values)
        return matrices + self.channels * self.kernel + 2 * self.value_heads + self.value_dim

    def weights(self, prefix: str, shard: Shard) -> WeightMap:
        prefix += "linear_attn."
        sections = (0, self.keys), (self.keys, self.keys), (2 * self.keys, self.values)
        return {
            **{f"{name}.weight": rows(f"{prefix}{name}.weight", shard, n) for name, n in self.projections.items()},
            **{
                name: joined(shard, *((prefix + name, *section) for section in sections))
                for name in ("in_proj_qkv.weight", "conv1d.weight")
            },
            **{name: rows(prefix + name, shard, self.value_heads) for name in ("A_log", "dt_bias")},
            "norm.weight": whole(prefix + "norm.weight", is_partial=True),
            "out_proj.weight": columns(prefix + "out_proj.weight", shard, self.values),
        }
