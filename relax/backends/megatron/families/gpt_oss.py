"""gpt-oss: attention sinks, a window in every other layer, clamped experts, and a bias on every matrix."""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, Layer, windows
from relax.backends.megatron.blocks import Attention, Experts


def describe(config: Any) -> Architecture:
    shape = config.num_local_experts, config.intermediate_size, config.num_experts_per_tok
    experts = Experts(*shape, router_name="router", biased=True, clamp=config.swiglu_limit, stacked=True)
    mixers = [Attention.of(config, qkv_bias=True, output_bias=True, sinks=True, window=w) for w in windows(config)]
    return Architecture.of(config, [Layer(mixer, experts) for mixer in mixers])


FIXED = {"attention_bias": True, "swiglu_alpha": 1.702}
FAMILY = Family("gpt-oss", ("gpt_oss",), describe, FIXED, sglang_ties=False, sglang_slides=True)
