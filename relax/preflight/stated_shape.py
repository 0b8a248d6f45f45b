"""A model's config from a job's shape flags, for when the model is not at hand."""

import re
from pathlib import PurePath
from typing import Any

from relax.backends.megatron.shape import KEYS, LATENT
from relax.config.megatron_shape import SPECS, expert_layers, spec_name
from relax.config.settings import Settings
from relax.errors import UsageError

CONTEXT = 1 << 20
"""The flags seldom say, so no length is refused."""


def _model_type(s: Settings) -> str:
    """The family whose blocks the flags describe."""
    moe = "_moe" * bool(s.num_experts)
    named = SPECS.get(spec_name(s.spec)) or ("qwen3_5" if s.attention_output_gate or s.use_gated_attention else None)
    if named:
        return named + moe * (named == "qwen3_5")
    if s.multi_latent_attention:
        return "deepseek_v3"
    if s.moe_router_score_function == "sigmoid":
        return "glm4_moe"
    if s.qk_layernorm:
        sees = s.multimodal_keys or re.search(r"(?i)\bvl\b", PurePath(s.hf_checkpoint).name)
        return f"qwen3{'_vl' * bool(sees)}{moe}"
    if s.num_experts:
        raise UsageError("the shape flags describe no family that Relax knows. Give its config.json as --model-config.")
    return "glm4" if s.post_mlp_layernorm else "qwen2" if s.add_qkv_bias else "llama"


def _experts(s: Settings, kind: str) -> dict[str, Any]:
    sparse = expert_layers(s.moe_layer_freq or "1", s.num_layers or 0)
    shared, width = s.moe_shared_expert_intermediate_size or 0, s.moe_ffn_hidden_size or s.ffn_hidden_size or 1
    if kind not in ("deepseek_v3", "glm4_moe"):
        dense = [layer for layer, has in enumerate(sparse) if not has]
        own = {"shared_expert_intermediate_size": shared} if shared else {}
        return own | {"mlp_only_layers": dense, "norm_topk_prob": not s.moe_router_pre_softmax}
    return {
        "n_routed_experts": s.num_experts,
        "n_shared_experts": shared // width,
        "first_k_dense_replace": sparse.count(False),
        "n_group": s.moe_router_num_groups or 1,
        "topk_group": s.moe_router_group_topk or 1,
        "routed_scaling_factor": s.moe_router_topk_scaling_factor or 1.0,
    }


def _rope(s: Settings) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": s.rotary_base or 10_000.0}
    rope["partial_rotary_factor"] = s.rotary_percent or 1.0
    factor = s.rope_scaling_factor or s.rotary_scaling_factor or (8.0 if s.use_rope_scaling else 1.0)
    return rope | {"rope_type": "linear", "factor": factor} if factor != 1 else rope


def stated_config(s: Settings) -> Any:
    """What the flags leave unsaid, such as the sizes of a tower or a delta net, is transformers' default."""
    from transformers import AutoConfig

    assert s.hidden_size and s.num_attention_heads
    kind, tied = _model_type(s), not s.untie_embeddings_and_output_weights
    text = {key: value for name, key in KEYS.items() if (value := getattr(s, name))}
    text = {"num_key_value_heads": s.num_attention_heads, "head_dim": s.hidden_size // s.num_attention_heads} | text
    text |= {"max_position_embeddings": CONTEXT, "rope_parameters": _rope(s), "tie_word_embeddings": tied}
    text |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    text |= _experts(s, kind) if s.num_experts else {}
    if kind == "deepseek_v3":
        del text["head_dim"]
        text |= {key: value for name, key in LATENT.items() if (value := getattr(s, name)) or name == "q_lora_rank"}
    if kind == "glm4_moe":
        text |= {"attention_bias": s.add_qkv_bias, "use_qk_norm": s.qk_layernorm}
    if kind.startswith(("qwen3_vl", "qwen3_5")):
        vision = {"out_hidden_size": s.hidden_size}
        text = {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}
    try:
        return AutoConfig.for_model(kind, **text)
    except Exception as error:
        raise UsageError(f"the shape flags do not describe a {kind} model: {error}") from None
