"""A delta net's forward pass, for any module whose parameters have transformers' names. It may hold some heads only."""

from typing import Any

import torch
import torch.nn.functional as F

from relax.backends.delta_net.recurrence import Inputs, Recur


def delta_net(module: Any, hidden: torch.Tensor, recur: Recur) -> torch.Tensor:
    """`hidden` is [tokens, hidden size]."""
    heads, key_dim = module.num_k_heads, module.head_k_dim

    def by_head(channels: torch.Tensor, dim: int) -> torch.Tensor:
        sections = channels.tensor_split([heads * key_dim, 2 * heads * key_dim], dim)
        return torch.cat([section.unflatten(dim, (heads, -1)) for section in sections], dim + 1)

    filters = by_head(module.conv1d.weight[:, 0], 0)
    if hasattr(module, "in_proj_qkvz"):
        mixed, gate = module.in_proj_qkvz(hidden).unflatten(1, (heads, -1)).tensor_split([filters.shape[1]], 2)
        write, rate = (half.flatten(1) for half in module.in_proj_ba(hidden).unflatten(1, (heads, -1)).chunk(2, 2))
    else:
        mixed, gate = by_head(module.in_proj_qkv(hidden), 1), module.in_proj_z(hidden)
        write, rate = module.in_proj_b(hidden), module.in_proj_a(hidden)
    log_decay = -module.A_log.float().exp() * F.softplus(rate.float() + module.dt_bias)
    output = recur(module.layer_idx, Inputs(mixed, log_decay, write.sigmoid(), filters, key_dim))
    normed = F.rms_norm(output.float(), output.shape[2:], eps=module.layer_norm_epsilon).to(output.dtype)
    gated = module.norm.weight * normed * F.silu(gate.reshape(output.shape).float())
    return module.out_proj(gated.to(output.dtype).flatten(1))
