"""Attention on more tensor-parallel ranks than there are key-value heads, so that several ranks share each one."""

from typing import Any

import torch

from relax.backends.megatron import core


class SharedHeadAttention(core.SelfAttention):
    """A rank projects its own queries and gates, and a part of one key and one value, which the ranks then exchange.

    No weight is held twice, so the optimizer needs to know nothing of this. Megatron's own way gathers the queries too,
    and on 0.16 gives a rank the gates of other ranks' heads.
    """

    def get_query_key_value_tensors(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        config, group = self.config, self.pg_collection.tp
        head_dim, sharers = config.kv_channels, group.size() // config.num_query_groups
        part = head_dim // sharers
        own, parts = self.linear_qkv(hidden_states)[0].tensor_split([-2 * part], 2)
        query, *gate = own.unflatten(2, (1 + config.attention_output_gate, -1, head_dim)).unbind(2)
        # The backward pass adds up the sharers' gradients.
        gathered = core.tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(parts, group)
        head = gathered.unflatten(2, (-1, sharers, 2, part))[:, :, group.rank() // sharers]
        key, value = (each.flatten(2)[:, :, None] for each in head.unbind(3))
        if config.qk_layernorm:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        return query, key, value, *gate
