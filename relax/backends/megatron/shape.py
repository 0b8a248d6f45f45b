"""Checks a run script's shape flags against the model's config.json."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from relax.backends.megatron.architecture import Architecture, rope
from relax.backends.megatron.blocks import Attention, LatentAttention
from relax.backends.megatron.families import describe
from relax.config.megatron_shape import SPECS, ShapeSettings, expert_layers, spec_name
from relax.config.section import flag
from relax.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The flags that are keys of a config under another name.
KEYS = {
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
LATENT = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}


def check_shape(settings: ShapeSettings, hf_config: PreTrainedConfig) -> None:
    """Takes any architecture. A flag is skipped if this one's config has no known way to state it."""
    conflicts = []
    for name, (actual, source) in _facts(hf_config).items():
        given = getattr(settings, name)
        if given not in (None, False, []) and not _agree(name, given, actual):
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
    if name == "spec":
        return bool(actual.startswith(SPECS[spec_name(given)]))
    if name == "max_position_embeddings":
        return bool(given <= actual)
    if name == "moe_layer_freq":
        return bool(expert_layers(given, len(actual)) == actual)
    return math.isclose(given, actual, rel_tol=1e-6) if isinstance(given, float) else bool(given == actual)


def _show(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(value)
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _facts(hf_config: PreTrainedConfig) -> dict[str, tuple[Any, str]]:
    """For each flag, the value that it must have, and the part of the config that requires it."""
    config, model = hf_config.get_text_config(), describe(hf_config)
    facts: dict[str, tuple[Any, str]] = {
        name: (value, f"{key} {_show(value)}")
        for name, key in KEYS.items()
        if (value := getattr(config, key, None)) is not None
    }
    if theta := rope(config).get("rope_theta"):
        facts["rotary_base"] = (theta, f"rope_theta {_show(theta)}")
    facts["spec"] = (config.model_type, f"model_type {config.model_type}")
    tied = getattr(hf_config, "tie_word_embeddings", False)
    facts["untie_embeddings_and_output_weights"] = (not tied, "tie_word_embeddings true")
    if not model:
        return facts
    if all(model.has_experts):  # Scripts give the width of a dense MLP even where there is none.
        facts.pop("ffn_hidden_size", None)
    if model.first(LatentAttention):  # They also give some width of a head, which Megatron does not read.
        facts.pop("kv_channels", None)
    return facts | _family_facts(config, model) | _attention_facts(config, model) | _expert_facts(config, model)


def _family_facts(config: PreTrainedConfig, model: Architecture) -> dict[str, tuple[Any, str]]:
    """What the model's family implies without stating it."""
    family = f"model_type {config.model_type}, which"
    factor = rope(config).get("factor")
    scaling = f"a RoPE scaling factor of {_show(factor)}" if factor else "no RoPE scaling"
    rotated = rope(config).get("partial_rotary_factor", 1.0)
    sparse, no_such_norm = model.has_experts, (None, f"{family} has no such norm")
    return {
        "swiglu": (config.hidden_act == "silu", f"hidden_act {config.hidden_act}"),
        "normalization": ("RMSNorm", f"{family} uses RMSNorm"),
        "position_embedding_type": ("rope", f"{family} uses rope"),
        "rotary_percent": (rotated, f"a rotated share of {_show(rotated)}"),
        "use_rope_scaling": (factor is not None, scaling),
        "rope_scaling_factor": (factor, scaling),
        "rotary_scaling_factor": (factor or 1.0, scaling),
        "moe_layer_freq": (sparse, f"experts in {sum(sparse)} of {len(sparse)} layers"),
        "apply_layernorm_1p": (model.zero_centred_norms, f"{family} has plain norms"),
        "post_self_attn_layernorm": no_such_norm,
        "post_mlp_layernorm": no_such_norm,
    } | {name: (value, f"{name} {value}") for name in ("mscale", "mscale_all_dim") if (value := rope(config).get(name))}


def _attention_facts(config: PreTrainedConfig, model: Architecture) -> dict[str, tuple[Any, str]]:
    family = f"model_type {config.model_type}, which"
    attention, latent = model.first(Attention), model.first(LatentAttention)
    gate = (bool(attention and attention.gated), f"{family} does not gate attention")
    facts: dict[str, tuple[Any, str]] = dict.fromkeys(("attention_output_gate", "use_gated_attention"), gate)
    if latent:
        return facts | {name: (getattr(config, key), f"{key} {getattr(config, key)}") for name, key in LATENT.items()}
    facts |= dict.fromkeys(("multi_latent_attention", *LATENT), (None, f"{family} has no latent attention"))
    if attention:
        biased = attention.output_bias or (not attention.qkv_bias and getattr(config, "attention_bias", False))
        facts |= {
            "kv_channels": (attention.head_dim, f"heads of width {attention.head_dim}"),
            "qk_layernorm": (attention.qk_norm, f"{family} does not normalise queries and keys"),
            "add_qkv_bias": (attention.qkv_bias or biased, f"{family} has no such bias"),
            "disable_bias_linear": (not (biased or getattr(config, "mlp_bias", False)), "attention_bias or mlp_bias"),
            "rotary_interleaved": (None, f"{family} rotates the two halves of a head"),
        }
    return facts


def _expert_facts(config: PreTrainedConfig, model: Architecture) -> dict[str, tuple[Any, str]]:
    family = f"model_type {config.model_type}, which"
    if not (experts := model.experts):
        names = [name for name in ShapeSettings.model_fields if name.startswith("moe_") and name != "moe_layer_freq"]
        return dict.fromkeys(("num_experts", *names), (None, f"{family} has no experts"))
    sigmoid = experts.scoring == "sigmoid"
    return {
        "num_experts": (experts.count, f"{experts.count} experts"),
        "moe_ffn_hidden_size": (experts.width, f"experts of width {experts.width}"),
        "moe_router_score_function": (experts.scoring, f"{family} uses {experts.scoring}"),
        # Megatron ignores this flag under sigmoid.
        "moe_router_pre_softmax": (sigmoid or not experts.normalised, "norm_topk_prob true"),
        "moe_router_enable_expert_bias": (sigmoid, f"{family} has no such bias"),
        "moe_router_num_groups": (experts.groups, f"n_group {experts.groups}"),
        "moe_router_group_topk": (experts.top_groups, f"topk_group {experts.top_groups}"),
        "moe_router_topk_scaling_factor": (experts.scale, f"routed_scaling_factor {_show(experts.scale)}"),
        "moe_shared_expert_intermediate_size": (
            experts.shared_width,
            f"shared experts of width {experts.shared_width}",
        ),
        "moe_shared_expert_gate": (experts.shared_gated, f"{family} has no gate on a shared expert"),
    }
