"""The two modules that let Megatron's local layers take packed sequences, and sequence and context parallelism."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from relax.backends.attention import PackAttention
from relax.backends.megatron import core


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config: core.TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # Each rank then sees only some tokens, and Megatron must add up this gradient over the ranks.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


@dataclass
class PackParams(core.PackedSeqParams):
    """Megatron hands this on to every layer's attention, also when it recomputes one."""

    attention: PackAttention | None = None
    unpadded: int = 0


class Attention(torch.nn.Module):
    def __init__(self, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, packed_seq_params: Any, **__: Any
    ) -> torch.Tensor:
        # Outside its own packed format, Megatron keeps a batch dimension of 1.
        query, key, value = (tensor.flatten(0, -3) for tensor in (query, key, value))
        group = core.parallel_state.get_context_parallel_group()
        if group.size() > 1:
            local = torch.stack([key, value], 1)
            gathered = core.tensor_parallel.gather_from_sequence_parallel_region(local, group=group)
            key, value = torch.cat([local, gathered]).unbind(1)
        result = packed_seq_params.attention(query[: packed_seq_params.unpadded], key, value, self.scale)
        return F.pad(result.flatten(1), (0, 0, 0, len(query) - len(result)))[:, None]
