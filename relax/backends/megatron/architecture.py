"""What the Megatron trainer needs to know of a model, read from its Hugging Face config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from relax.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3-MoE"}
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    qkv_bias: bool
    qk_norm: bool
    has_experts: tuple[bool, ...]
    """Whether each layer has experts."""
    experts: int = 0
    expert_ffn: int = 0
    top_k: int = 0

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Architecture:
        """Refuses a model that the trainer would compute differently from transformers."""
        if config.model_type not in FAMILIES:
            name = (getattr(config, "architectures", None) or [config.model_type])[0]
            raise UsageError(
                f"--train-backend megatron does not support the architecture {name} (model_type "
                f"{config.model_type!r} in config.json). It supports {', '.join(FAMILIES.values())}. "
                "Use --train-backend torch."
            )
        if feature := _unsupported_feature(config):
            raise UsageError(
                f"--train-backend megatron does not support {FAMILIES[config.model_type]} with {feature} in "
                "config.json. Use --train-backend torch."
            )
        has_experts = tuple(layers_with_experts(config))
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            ffn=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim(config),
            vocabulary=config.vocab_size,
            tied=bool(config.tie_word_embeddings),
            qkv_bias=config.model_type == "qwen2",
            qk_norm=config.model_type in ("qwen3", "qwen3_moe"),
            has_experts=has_experts,
            experts=config.num_experts if any(has_experts) else 0,
            expert_ffn=config.moe_intermediate_size if any(has_experts) else 0,
            top_k=config.num_experts_per_tok if any(has_experts) else 0,
        )


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope(config: PreTrainedConfig) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}


def layers_with_experts(config: PreTrainedConfig) -> list[bool]:
    if config.model_type != "qwen3_moe" or not config.num_experts:
        return [False] * config.num_hidden_layers
    return [
        layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
        for layer in range(config.num_hidden_layers)
    ]


def _unsupported_feature(config: PreTrainedConfig) -> str | None:
    if config.hidden_act != "silu":
        return f"hidden_act {config.hidden_act!r}"
    if (kind := rope(config).get("rope_type", "default")) not in _STATIC_ROPE:
        return f"rope_type {kind!r}"
    if rope(config).get("partial_rotary_factor", 1.0) != 1.0:
        return "partial_rotary_factor"
    if config.model_type != "qwen2":  # Qwen2 does not read these.
        for key in ("attention_bias", "mlp_bias"):
            if getattr(config, key, False):
                return key
    if getattr(config, "quantization_config", None):
        return "quantization_config"
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return "use_sliding_window" if getattr(config, "use_sliding_window", False) and windowed else None
