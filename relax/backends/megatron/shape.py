"""Checks a run script's shape flags against the model's config.json."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from relax.backends.megatron.architecture import FAMILIES, head_dim, layers_with_experts, rope
from relax.config.megatron_shape import ShapeSettings, expert_layers
from relax.config.section import flag
from relax.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def check_shape(settings: ShapeSettings, hf_config: PreTrainedConfig) -> None:
    """Takes any architecture. A flag is skipped if this one's config has no known way to state it."""
    config = hf_config.get_text_config()
    conflicts = []
    for name, (actual, source) in _facts(config).items():
        given = getattr(settings, name)
        if given is not None and given is not False and not _agree(name, given, actual):
            shown = flag(name) if given is True else f"{flag(name)} {_show(given)}"
            conflicts.append(f"  {shown}, but config.json has {source}")
    if conflicts:
        raise UsageError(
            "The shape flags describe another model than --hf-checkpoint:\n"
            + "\n".join(conflicts)
            + "\nCheck which model file the run script sources. The flags are optional, and can be left out."
        )


def _agree(name: str, given: Any, actual: Any) -> bool:
    if actual is None:
        return False
    if name == "max_position_embeddings":
        return bool(given <= actual)
    if name == "moe_layer_freq":
        return bool(expert_layers(given, len(actual)) == actual)
    return math.isclose(given, actual, rel_tol=1e-6) if isinstance(given, float) else bool(given == actual)


def _show(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _facts(config: PreTrainedConfig) -> dict[str, tuple[Any, str]]:
    """For each flag, the value that it must have, and the part of the config that requires it."""
    keys = {
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "ffn_hidden_size": "intermediate_size",
        "num_attention_heads": "num_attention_heads",
        "num_query_groups": "num_key_value_heads",
        "kv_channels": "head_dim",
        "vocab_size": "vocab_size",
        "max_position_embeddings": "max_position_embeddings",
        "norm_epsilon": "rms_norm_eps",
        "num_experts": "num_experts",
        "moe_ffn_hidden_size": "moe_intermediate_size",
        "moe_router_topk": "num_experts_per_tok",
    }
    facts: dict[str, tuple[Any, str]] = {
        name: (value, f"{key} {_show(value)}")
        for name, key in keys.items()
        if (value := getattr(config, key, None)) is not None
    }
    if theta := rope(config).get("rope_theta"):
        facts["rotary_base"] = (theta, f"rope_theta {_show(theta)}")
    tied = getattr(config, "tie_word_embeddings", False)
    facts["untie_embeddings_and_output_weights"] = (not tied, "tie_word_embeddings true")
    return _family_facts(config) | facts if config.model_type in FAMILIES else facts


def _family_facts(config: PreTrainedConfig) -> dict[str, tuple[Any, str]]:
    """What the supported families imply without stating it."""
    kind = config.model_type
    family = f"model_type {kind}, which"
    biased = kind != "qwen2" and getattr(config, "attention_bias", False)
    factor = rope(config).get("factor")
    scaling = f"a RoPE scaling factor of {_show(factor)}" if factor else "no RoPE scaling"
    rotated = rope(config).get("partial_rotary_factor", 1.0)
    sparse = layers_with_experts(config)
    no_experts = (None, f"{family} has no experts")
    return {
        "kv_channels": (head_dim(config), f"heads of width {head_dim(config)}"),
        "swiglu": (config.hidden_act == "silu", f"hidden_act {config.hidden_act}"),
        "qk_layernorm": (kind.startswith("qwen3"), f"{family} does not normalise queries and keys"),
        "normalization": ("RMSNorm", f"{family} uses RMSNorm"),
        "position_embedding_type": ("rope", f"{family} uses rope"),
        "rotary_percent": (rotated, f"a rotated share of {_show(rotated)}"),
        "use_rope_scaling": (factor is not None, scaling),
        "rope_scaling_factor": (factor, scaling),
        "rotary_scaling_factor": (factor or 1.0, scaling),
        "disable_bias_linear": (not (biased or getattr(config, "mlp_bias", False)), "attention_bias or mlp_bias"),
        "add_qkv_bias": (kind == "qwen2" or biased, f"{family} has no such bias"),
        "num_experts": no_experts,
        "moe_ffn_hidden_size": no_experts,
        "moe_router_topk": no_experts,
        "moe_router_score_function": ("softmax", f"{family} uses softmax") if any(sparse) else no_experts,
        "moe_router_pre_softmax": (not config.norm_topk_prob, "norm_topk_prob true") if any(sparse) else no_experts,
        "moe_layer_freq": (sparse, f"experts in {sum(sparse)} of {len(sparse)} layers"),
    }
