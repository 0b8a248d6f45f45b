"""GLM-4.7-Flash: DeepSeek's layers, with a list that says which have experts."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer
from relax.backends.megatron.families.deepseek_v3 import ROUTING, feed_forward, latent_attention


def describe(config: Any) -> Architecture:
    mlps = [feed_forward(config, sparse=kind == "sparse") for kind in config.mlp_layer_types]
    return Architecture.of(config, [Layer(latent_attention(config), mlp) for mlp in mlps])


FAMILY = Family("GLM-4.7-Flash", ("glm4_moe_lite",), describe, ROUTING | {"attention_bias": False}, sglang_ties=False)
