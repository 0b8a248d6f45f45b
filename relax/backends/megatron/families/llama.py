"""Llama, and the models that are published under its name, such as SmolLM."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer
from relax.backends.megatron.blocks import Attention, Mlp


def describe(config: Any) -> Architecture:
    layer = Layer(Attention.of(config), Mlp(config.intermediate_size))
    return Architecture.of(config, [layer] * config.num_hidden_layers)


FAMILY = Family(
    "Llama", ("llama",), describe, fixed={"attention_bias": False, "mlp_bias": False}, sglang_dp_attention=False
)
