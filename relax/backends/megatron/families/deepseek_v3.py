"""DeepSeek-V3 and R1: latent attention, a few dense layers, and then experts with a sigmoid router."""

import math
from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer, rope
from relax.backends.megatron.blocks import Experts, LatentAttention, Mlp

ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def latent_attention(config: Any) -> LatentAttention:
    scale, scaling = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5, rope(config)
    if scaling.get("rope_type", "default") != "default" and scaling.get("mscale_all_dim") and scaling["factor"] > 1:
        scale *= (1 + 0.1 * scaling["mscale_all_dim"] * math.log(scaling["factor"])) ** 2
    ranks = config.q_lora_rank, config.kv_lora_rank
    sizes = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    return LatentAttention(config.num_attention_heads, *ranks, *sizes, config.rope_interleave, scale)


def feed_forward(config: Any, *, sparse: bool) -> Mlp | Experts:
    if not sparse:
        return Mlp(config.intermediate_size)
    return Experts(
        config.n_routed_experts,
        config.moe_intermediate_size,
        config.num_experts_per_tok,
        scoring="sigmoid",
        normalised=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
        shared_width=config.n_shared_experts * config.moe_intermediate_size,
    )


def describe(config: Any) -> Architecture:
    mlps = [feed_forward(config, sparse=i >= config.first_k_dense_replace) for i in range(config.num_hidden_layers)]
    return Architecture.of(config, [Layer(latent_attention(config), mlp) for mlp in mlps])


FAMILY = Family("DeepSeek-V3", ("deepseek_v3",), describe, ROUTING | {"attention_bias": False}, sglang_ties=False)
