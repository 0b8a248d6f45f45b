"""Qwen3-Next: Qwen3.5's layers, with the delta net's input projections fused."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer
from relax.backends.megatron.families.qwen3_5 import FIXED, mixers, shared_expert
from relax.backends.megatron.families.qwen3_moe import feed_forward


def describe(config: Any) -> Architecture:
    layers = [
        Layer(mixer, feed_forward(config, index, **shared_expert(config)))
        for index, mixer in enumerate(mixers(config, fused=True))
    ]
    return Architecture.of(config, layers, zero_centred_norms=True)


FAMILY = Family("Qwen3-Next", ("qwen3_next",), describe, FIXED, sglang_ties=False)
