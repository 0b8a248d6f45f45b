"""Qwen2 and Qwen2.5: biases on the queries, keys and values."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer, windows
from relax.backends.megatron.blocks import Attention, Mlp


def describe(config: Any) -> Architecture:
    mixers = [Attention.of(config, qkv_bias=True, window=window) for window in windows(config)]
    return Architecture.of(config, [Layer(mixer, Mlp(config.intermediate_size)) for mixer in mixers])


FAMILY = Family("Qwen2", ("qwen2",), describe, sglang_dp_attention=False)
