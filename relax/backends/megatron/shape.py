"""Checks a run script's shape flags against the model's config.json."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from relax.backends.megatron.architecture import Architecture, rope
from relax.backends.megatron.blocks import Attention, LatentAttention
from relax.backends.megatron.families import describe
from relax.config.megatron_shape import ShapeSettings, expert_layers
from relax.config.section import flag
from relax.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def check_shape(settings: ShapeSettings, hf_config: PreTrainedConfig) -> None:
    """Takes any architecture. A flag is skipped if this one's config has no known way to state it."""
    conflicts = []
    for name, (actual, source) in _facts(hf_config).items():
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
    if isinstance(actual, set):
        return given in actual
    if name == "max_position_embeddings":
        return bool(given <= actual)
    if name == "moe_layer_freq":
        return bool(expert_layers(given, len(actual)) == actual)
    return math.isclose(given, actual, rel_tol=1e-6) if isinstance(given, float) else bool(given == actual)


def _show(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _facts(hf_config: PreTrainedConfig) -> dict[str, tuple[Any, str]]:
    """For each flag, the value that it must have, and the part of the config that requires it."""
    config, model = hf_config.get_text_config(), describe(hf_config)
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
    tied = getattr(hf_config, "tie_word_embeddings", False)
    facts["untie_embeddings_and_output_weights"] = (not tied, "tie_word_embeddings true")
    return facts | _family_facts(config, model) if model else facts


def _family_facts(config: PreTrainedConfig, model: Architecture) -> dict[str, tuple[Any, str]]:
    """What the model's family implies without stating it."""
    family = f"model_type {config.model_type}, which"
    factor = rope(config).get("factor")
    scaling = f"a RoPE scaling factor of {_show(factor)}" if factor else "no RoPE scaling"
    rotated = rope(config).get("partial_rotary_factor", 1.0)
    sparse, attention, latent = model.has_experts, model.first(Attention), model.first(LatentAttention)
    facts: dict[str, tuple[Any, str]] = {
        "swiglu": (config.hidden_act == "silu", f"hidden_act {config.hidden_act}"),
        "normalization": ("RMSNorm", f"{family} uses RMSNorm"),
        "position_embedding_type": ("rope", f"{family} uses rope"),
        "rotary_percent": (rotated, f"a rotated share of {_show(rotated)}"),
        "use_rope_scaling": (factor is not None, scaling),
        "rope_scaling_factor": (factor, scaling),
        "rotary_scaling_factor": (factor or 1.0, scaling),
        "moe_layer_freq": (sparse, f"experts in {sum(sparse)} of {len(sparse)} layers"),
    }
    if attention:
        biased = attention.output_bias or (not attention.qkv_bias and getattr(config, "attention_bias", False))
        facts |= {
            "kv_channels": (attention.head_dim, f"heads of width {attention.head_dim}"),
            "qk_layernorm": (attention.qk_norm, f"{family} does not normalise queries and keys"),
            "add_qkv_bias": (attention.qkv_bias or biased, f"{family} has no such bias"),
            "disable_bias_linear": (not (biased or getattr(config, "mlp_bias", False)), "attention_bias or mlp_bias"),
        }
    if latent:  # Run scripts give one of its head's widths, which Megatron does not read.
        facts["kv_channels"] = ({latent.plain_dim, latent.value_dim}, f"qk_nope_head_dim {latent.plain_dim}")
    routing = ("num_experts", "moe_ffn_hidden_size", "moe_router_topk", "moe_router_score_function")
    if not (experts := model.experts):
        return facts | dict.fromkeys((*routing, "moe_router_pre_softmax"), (None, f"{family} has no experts"))
    return facts | {
        "num_experts": (experts.count, f"{experts.count} experts"),
        "moe_ffn_hidden_size": (experts.width, f"experts of width {experts.width}"),
        "moe_router_score_function": (experts.scoring, f"{family} uses {experts.scoring}"),
        # Megatron ignores this flag under sigmoid.
        "moe_router_pre_softmax": (experts.scoring == "sigmoid" or not experts.normalised, "norm_topk_prob true"),
    }
