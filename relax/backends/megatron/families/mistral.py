"""Mistral: Llama, with a sliding window in every layer or in none."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer
from relax.backends.megatron.blocks import Attention, Mlp


def describe(config: Any) -> Architecture:
    layer = Layer(Attention.of(config, window=config.sliding_window), Mlp(config.intermediate_size))
    return Architecture.of(config, [layer] * config.num_hidden_layers)


FAMILY = Family("Mistral", ("mistral",), describe, sglang_dp_attention=False)
