"""The forward pass of the Llama family on a CPU, over a transformers model's own parameters.

On a CPU, the stock layers' element-wise work takes a third of training time, and their Python a fifth of decoding.
"""

from typing import Any

import torch
import torch.nn.functional as F

from relax.backends.torch.kernels import Attend
from relax.backends.torch.native.fused import GatedMLP, RMSNorm, Rotate
from relax.backends.torch.native.products import linear


def _normed(x: torch.Tensor, norm: Any) -> torch.Tensor:
    return RMSNorm.apply(x, norm.weight, norm.variance_epsilon)


def hidden(
    model: Any, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend, wanted: torch.Tensor
) -> torch.Tensor:
    """The last hidden state of each wanted token. The last layer needs only keys and values from the others."""
    body, table = model.base_model, model.base_model.embed_tokens
    tied = hasattr(model, "lm_head") and table.weight is model.lm_head.weight
    # A tied head gives the table a dense gradient anyway, to which a sparse one adds just its own rows.
    x = F.embedding(tokens, table.weight, table.padding_idx, sparse=tied)
    cos, sin = (values[0, :, None] for values in body.rotary_emb(x, positions[None]))
    sin = sin.chunk(2, -1)[0]
    for index, layer in enumerate(body.layers):
        attention, mlp = layer.self_attn, layer.mlp
        inputs = _normed(x, layer.input_layernorm)
        query, key, value = (
            linear(inputs, each.weight, each.bias).contiguous().unflatten(1, (-1, attention.head_dim))
            for each in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if "q_norm" in attention._modules:
            query, key = _normed(query, attention.q_norm), _normed(key, attention.k_norm)
        mixed = attend(index, Rotate.apply(query, cos, sin), Rotate.apply(key, cos, sin), value, attention.scaling)
        if layer is body.layers[-1]:
            x, mixed = x.index_select(0, wanted), mixed.index_select(0, wanted)
        x = x + linear(mixed.flatten(1), attention.o_proj.weight, attention.o_proj.bias)
        inputs = _normed(x, layer.post_attention_layernorm)
        x = x + GatedMLP.apply(inputs, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)
    return body.norm(x)
