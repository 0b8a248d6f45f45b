"""Estimates of a model's parameters, activations and arithmetic, from its config alone."""

from typing import Any

from relax.config.settings import Settings


def _shape(config: Any) -> tuple[int, int, int, int]:
    """Layers, hidden size, and the widths of all queries and of all keys."""
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or hidden // heads
    keys = (getattr(config, "num_key_value_heads", None) or heads) * size
    return config.num_hidden_layers, hidden, heads * size, keys


def _mlp_width(config: Any, *, active: bool) -> int:
    """`active`: of the experts, only those that one token uses."""
    dense = getattr(config, "intermediate_size", None) or 8 * config.hidden_size // 3
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 0)
    experts = getattr(config, "num_experts_per_tok", 0) if active else experts
    return experts * (getattr(config, "moe_intermediate_size", None) or dense) if experts else dense


def _in_layers(config: Any, *, active: bool) -> int:
    layers, hidden, queries, keys = _shape(config)
    return layers * hidden * (2 * queries + 2 * keys + 3 * _mlp_width(config, active=active))


def head_size(config: Any) -> int:
    config = config.get_text_config()
    return config.vocab_size * config.hidden_size


def parameter_count(config: Any) -> int:
    """Counts the matrices of a Llama-like model, which is close for most other models."""
    config = config.get_text_config()
    embeddings = 1 if getattr(config, "tie_word_embeddings", False) else 2
    return embeddings * head_size(config) + _in_layers(config, active=False)


def cached_values(config: Any) -> int:
    """The keys and values of one token."""
    layers, _, _, keys = _shape(config.get_text_config())
    return 2 * layers * keys


def activation_values(config: Any, *, recompute: bool) -> int:
    """What one token keeps for the backward pass."""
    layers, hidden, queries, keys = _shape(config := config.get_text_config())
    one_layer = 6 * hidden + 4 * queries + 4 * keys + 4 * _mlp_width(config, active=True)
    return 2 * hidden * layers + one_layer if recompute else layers * one_layer


def forward_flops(config: Any, tokens: float, attended: float, projected: float) -> float:
    """`attended`: the pairs of a query and a key. `projected`: the tokens whose logits are computed."""
    layers, _, queries, _ = _shape(config := config.get_text_config())
    return (
        2 * (tokens * _in_layers(config, active=True) + projected * head_size(config)) + 4 * attended * layers * queries
    )


def value_bytes(settings: Settings, on_gpu: bool) -> int:
    return 4 if settings.dtype_on("cuda" if on_gpu else "cpu") == "float32" else 2


def trainer_state_bytes(settings: Settings, config: Any, ranks: int, width: int) -> float:
    """A torch trainer rank's weights, gradients and optimizer, with those of its critic and its reference."""
    trained = 16 + (width if width < 4 else 0)  # Master, gradient and two moments.
    if settings.lora_rank or settings.optimizer_in_backward:
        trained = (4 if ranks > 1 else width) if settings.lora_rank else trained - 4
    own_reference = settings.needs_reference and not (
        settings.lora_rank and settings.reference_model == settings.hf_checkpoint
    )
    held = trained * (1 + settings.algorithm_spec.use_critic) + width * own_reference
    return held * parameter_count(config) / ranks
