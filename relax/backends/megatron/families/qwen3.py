"""Qwen3: normalised queries and keys."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer, windows
from relax.backends.megatron.blocks import Attention, Mlp


def describe(config: Any) -> Architecture:
    mixers = [Attention.of(config, qk_norm=True, window=window) for window in windows(config)]
    return Architecture.of(config, [Layer(mixer, Mlp(config.intermediate_size)) for mixer in mixers])


FAMILY = Family("Qwen3", ("qwen3",), describe, fixed={"attention_bias": False})
