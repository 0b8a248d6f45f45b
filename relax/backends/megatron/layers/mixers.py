"""Latent attention and the delta net. Megatron's own take neither shared prefixes nor, on 0.16, packed sequences.

Their parameters have transformers' names. Each tensor-parallel rank computes some of the heads, for all the tokens.
"""

import functools
from typing import Any

import torch
from torch import nn

from relax.backends.delta_net.layer import delta_net
from relax.backends.delta_net.recurrence import Inputs, Recur
from relax.backends.megatron import blocks, core
from relax.backends.megatron.layers.local import attend

# transformers gives the latents' norms this epsilon, whatever the config says.
LATENT_EPSILON = 1e-6


class _Mixer(nn.Module):
    def __init__(self, config: core.TransformerConfig) -> None:
        super().__init__()
        self._sequence_parallel = config.sequence_parallel
        self._linear = functools.partial(nn.utils.skip_init, nn.Linear, bias=False, dtype=config.params_dtype)

    def mix(self, hidden: torch.Tensor, params: Any) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: Any, **_: Any) -> tuple[torch.Tensor, None]:
        parallel = core.tensor_parallel
        enter, leave = parallel.copy_to_tensor_model_parallel_region, parallel.reduce_from_tensor_model_parallel_region
        if self._sequence_parallel:
            enter = parallel.gather_from_sequence_parallel_region
            leave = parallel.reduce_scatter_to_sequence_parallel_region
        return leave(self.mix(enter(hidden)[:, 0], packed_seq_params)[:, None]), None


class LatentAttention(_Mixer):
    def __init__(self, block: blocks.LatentAttention, config: core.TransformerConfig, **_: Any) -> None:
        super().__init__(config)
        self._block, self._heads = block, block.heads // config.tensor_model_parallel_size
        hidden, norm = config.hidden_size, functools.partial(nn.RMSNorm, eps=LATENT_EPSILON, dtype=config.params_dtype)
        if block.query_rank:
            self.q_a_proj, self.q_a_layernorm = self._linear(hidden, block.query_rank), norm(block.query_rank)
            self.q_b_proj = self._linear(block.query_rank, self._heads * block.key_dim)
        else:
            self.q_proj = self._linear(hidden, self._heads * block.key_dim)
        self.kv_a_proj_with_mqa = self._linear(hidden, block.kv_rank + block.rotary_dim)
        self.kv_a_layernorm = norm(block.kv_rank)
        self.kv_b_proj = self._linear(block.kv_rank, self._heads * (block.plain_dim + block.value_dim))
        self.o_proj = self._linear(self._heads * block.value_dim, hidden)

    def mix(self, hidden: torch.Tensor, params: Any) -> torch.Tensor:
        block, (cos, sin) = self._block, params.rotation

        def rotate(x: torch.Tensor) -> torch.Tensor:
            first, second = x.unflatten(2, (-1, 2)).unbind(3) if block.interleaved else x.chunk(2, 2)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], 2)

        def by_head(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return x.unflatten(1, (self._heads, -1)).tensor_split([block.plain_dim], 2)

        queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))) if block.query_rank else self.q_proj(hidden)
        latent, key_rotated = self.kv_a_proj_with_mqa(hidden).tensor_split([block.kv_rank], 1)
        (query, query_rotated), (key, value) = by_head(queries), by_head(self.kv_b_proj(self.kv_a_layernorm(latent)))
        query = torch.cat([query, rotate(query_rotated)], 2)
        key = torch.cat([key, rotate(key_rotated[:, None]).expand(-1, self._heads, -1)], 2)
        return self.o_proj(attend(params, query, key, value, block.scale))


class DeltaNet(_Mixer):
    def __init__(self, block: blocks.DeltaNet, config: core.TransformerConfig, layer_number: int, **_: Any) -> None:
        super().__init__(config)
        ranks, dtype = config.tensor_model_parallel_size, config.params_dtype
        self.num_k_heads, self.head_k_dim = block.key_heads // ranks, block.key_dim
        self.layer_idx, self.layer_norm_epsilon = layer_number - 1, config.layernorm_epsilon
        for name, rows in block.projections.items():
            self.add_module(name, self._linear(config.hidden_size, rows // ranks))
        self.conv1d = nn.Conv1d(1, block.channels // ranks, block.kernel, bias=False, dtype=dtype)
        self.A_log, self.dt_bias = (
            nn.Parameter(torch.empty(block.value_heads // ranks, dtype=dtype)) for _ in range(2)
        )
        self.norm = nn.RMSNorm(block.value_dim, dtype=dtype)
        self.out_proj = self._linear(block.values // ranks, config.hidden_size)

    def mix(self, hidden: torch.Tensor, params: Any) -> torch.Tensor:
        return delta_net(self, hidden, functools.partial(_across_context_ranks, params.recurrence))


def _across_context_ranks(recur: Recur, layer: int, inputs: Inputs) -> torch.Tensor:
    """A state passes through all of a sequence. So each rank takes some heads of every rank's tokens."""
    group = core.parallel_state.get_context_parallel_group()
    if (ranks := group.size()) == 1:
        return recur(layer, inputs)
    mixed, log_decay, beta = (
        core.tensor_parallel.all_to_all(group, each.unflatten(1, (ranks, -1)).transpose(0, 1).contiguous()).flatten(
            0, 1
        )
        for each in inputs[:3]
    )
    output = recur(layer, Inputs(mixed, log_decay, beta, inputs.filters.chunk(ranks)[group.rank()], inputs.key_dim))
    return core.tensor_parallel.all_to_all(group, output.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)
