"""Qwen3.5, dense or with experts: delta nets, with gated attention in every fourth layer."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer, rope
from relax.backends.megatron.blocks import Attention, DeltaNet, Experts, Mlp

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
FIXED = {"attention_bias": False, "attn_output_gate": True}


def mixers(config: Any, *, fused: bool) -> list[Attention | DeltaNet]:
    attention = Attention.of(config, rotary_share=rope(config)["partial_rotary_factor"], qk_norm=True, gated=True)
    return [
        DeltaNet.of(config, fused=fused) if kind == "linear_attention" else attention for kind in config.layer_types
    ]


def shared_expert(config: Any) -> dict[str, Any]:
    return {
        "shared_width": config.shared_expert_intermediate_size,
        "shared_gated": True,
        "shared_name": "shared_expert",
    }


def _feed_forward(config: Any) -> Mlp | Experts:
    if config.model_type == "qwen3_5_text":
        return Mlp(config.intermediate_size)
    return Experts(
        config.num_experts, config.moe_intermediate_size, config.num_experts_per_tok, **shared_expert(config)
    )


def describe(config: Any) -> Architecture:
    layers = [Layer(mixer, _feed_forward(config)) for mixer in mixers(config, fused=False)]
    return Architecture.of(config, layers, zero_centred_norms=True)


FAMILY = Family("Qwen3.5", MODEL_TYPES, describe, FIXED | {"norm_topk_prob": True, "mlp_only_layers": []})
