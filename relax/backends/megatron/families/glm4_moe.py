"""GLM-4.5, 4.6 and 4.7: attention with half of each head rotated, and DeepSeek's experts."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer, rope
from relax.backends.megatron.blocks import Attention
from relax.backends.megatron.families.deepseek_v3 import ROUTING, feed_forward


def describe(config: Any) -> Architecture:
    rotated = rope(config)["partial_rotary_factor"]
    attention = Attention.of(config, rotary_share=rotated, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
    sparse = [layer >= config.first_k_dense_replace for layer in range(config.num_hidden_layers)]
    return Architecture.of(config, [Layer(attention, feed_forward(config, sparse=each)) for each in sparse])


FAMILY = Family("GLM-4.5", ("glm4_moe",), describe, ROUTING, sglang_ties=False)
