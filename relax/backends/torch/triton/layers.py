"""The forward pass of the Llama family in Triton, over a transformers model's own parameters."""

import types
from typing import Any

import torch
import torch.nn.functional as F

from relax.backends.torch.kernels import Attend
from relax.backends.torch.triton.gate import Gate
from relax.backends.torch.triton.norm import AddNorm
from relax.backends.torch.triton.products import Linear, stacked
from relax.backends.torch.triton.rope import SplitHeads


def _joint_layers(block: Any) -> tuple[list[Any], list[Any]]:
    """The layers that read the same input, and are computed by one product."""
    attention, mlp = block.self_attn, block.mlp
    return [attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]


def _project(inputs: torch.Tensor, *layers: Any) -> torch.Tensor:
    if any(type(layer) is not torch.nn.Linear for layer in layers):  # They have LoRA adapters.
        outputs = [layer(inputs) for layer in layers]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    outputs = Linear.apply(inputs, *(layer.weight for layer in layers))
    return outputs if layers[0].bias is None else outputs + torch.cat([layer.bias for layer in layers])


def _add_norm(residual: torch.Tensor, update: torch.Tensor, norm: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return AddNorm.apply(residual, update, norm.weight, norm.variance_epsilon)


def _block(
    block: Any,
    residual: torch.Tensor,
    update: torch.Tensor,
    rope: tuple[torch.Tensor, torch.Tensor],
    attend: Attend,
    wanted: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The hidden state is `residual + update`, which the next norm adds up."""
    attention, (query_key_value, gate_up) = block.self_attn, _joint_layers(block)
    residual, inputs = _add_norm(residual, update, block.input_layernorm)
    gains = (getattr(attention, name).weight if hasattr(attention, name) else None for name in ("q_norm", "k_norm"))
    sizes = attention.config.rms_norm_eps, attention.config.num_attention_heads
    heads = SplitHeads.apply(_project(inputs, *query_key_value), *rope, *gains, *sizes)
    mixed = attend(attention.layer_idx, *heads, attention.scaling).flatten(1)
    if wanted is not None:
        residual, mixed = residual.index_select(0, wanted), mixed.index_select(0, wanted)
    residual, inputs = _add_norm(residual, _project(mixed, attention.o_proj), block.post_attention_layernorm)
    return residual, _project(Gate.apply(_project(inputs, *gate_up)), block.mlp.down_proj)


def install(model: Any) -> None:
    """Replaces each block's forward. FSDP and recomputation then wrap ours, as they would the model's own."""
    for block in model.base_model.layers:
        block.forward = types.MethodType(_block, block)


@torch.no_grad()
def join_weights(model: Any) -> None:
    """Lays the weights of each joint product end to end, so that it needs no copy of them."""
    for layers in (layers for block in model.base_model.layers for layers in _joint_layers(block)):
        if all(type(layer) is torch.nn.Linear for layer in layers):
            weights = [layer.weight for layer in layers]
            for weight, part in zip(weights, stacked(weights).split(list(map(len, weights))), strict=True):
                weight.data = part


def hidden(
    model: Any, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend, wanted: torch.Tensor
) -> torch.Tensor:
    body, table = model.base_model, model.base_model.embed_tokens
    residual = F.embedding(tokens, table.weight, table.padding_idx)
    update, angles = torch.zeros_like(residual), positions[:, None] * body.rotary_emb.inv_freq.float()
    rope = angles.cos() * body.rotary_emb.attention_scaling, angles.sin() * body.rotary_emb.attention_scaling
    for block in body.layers:
        narrows = block is body.layers[-1] and len(wanted) < len(tokens)
        residual, update = block(residual, update, rope, attend, wanted if narrows else None)
    return _add_norm(residual, update, body.norm)[1]
