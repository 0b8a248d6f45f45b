"""Estimates of memory, from the model's shape alone."""

from typing import Any

from relax.backends.packing import CPU_PASS_TOKENS
from relax.config.settings import Settings
from relax.training.layout import Layout

# Python, torch and transformers in one process, before any tensor.
PROCESS_BYTES = 0.45e9


def _shape(config: Any) -> tuple[int, int, int, int]:
    """Layers, hidden size, and the widths of all queries and of all keys."""
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or hidden // heads
    return (
        config.num_hidden_layers,
        hidden,
        heads * size,
        (getattr(config, "num_key_value_heads", None) or heads) * size,
    )


def _mlp_width(config: Any, experts: int) -> int:
    dense = getattr(config, "intermediate_size", None) or 8 * config.hidden_size // 3
    return experts * (getattr(config, "moe_intermediate_size", None) or dense) if experts else dense


def parameter_count(config: Any) -> int:
    """Counts the matrices of a Llama-like model, which is close for most other models."""
    config = config.get_text_config()
    layers, hidden, queries, keys = _shape(config)
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 0)
    embeddings = config.vocab_size * (1 if getattr(config, "tie_word_embeddings", False) else 2)
    return hidden * (embeddings + layers * (2 * queries + 2 * keys + 3 * _mlp_width(config, experts)))


def _width(settings: Settings, on_gpu: bool) -> int:
    return 4 if settings.dtype_on("cuda" if on_gpu else "cpu") == "float32" else 2


def torch_trainer_bytes(settings: Settings, config: Any, layout: Layout, prompt_tokens: int) -> float:
    config, width = config.get_text_config(), _width(settings, layout.trainer_on_gpu)
    layers, hidden, queries, keys = _shape(config)
    trained = 16 + (width if width < 4 else 0)  # Master, gradient and two moments.
    if settings.lora_rank or settings.optimizer_in_backward:
        trained = (4 if layout.ranks > 1 else width) if settings.lora_rank else trained - 4
    own_reference = settings.needs_reference and not (
        settings.lora_rank and settings.reference_model == settings.hf_checkpoint
    )
    held = (trained * (1 + settings.algorithm_spec.use_critic) + width * own_reference) / layout.ranks
    responses = settings.samples_per_update * settings.rollout_max_response_len
    update = responses + prompt_tokens * settings.samples_per_update / settings.n_samples_per_prompt
    budget = settings.max_tokens_per_gpu if layout.trainer_on_gpu else min(settings.max_tokens_per_gpu, CPU_PASS_TOKENS)
    tokens = max(min(update, budget), prompt_tokens + settings.rollout_max_response_len)
    per_token = 6 * hidden + 4 * queries + 4 * keys + 4 * _mlp_width(config, getattr(config, "num_experts_per_tok", 0))
    if settings.recompute == "full":
        per_token = hidden + per_token // layers
    logits = 3 * 4 * min(responses * config.vocab_size, 1 << 26)
    return held * parameter_count(config) + width * tokens * layers * per_token + logits + PROCESS_BYTES


def engine_bytes(settings: Settings, config: Any, layout: Layout, prompt_tokens: int) -> tuple[float, float]:
    """On each of an engine's devices: its weights, and the cache of its share of a step at full length."""
    config, width = config.get_text_config(), _width(settings, layout.gpus_per_engine > 0)
    layers, _, _, keys = _shape(config)
    samples = min(settings.samples_per_step / layout.engines, settings.engine_max_running_samples)
    cache = samples * (prompt_tokens + settings.rollout_max_response_len) * layers * 2 * keys * width
    devices = max(1, layout.gpus_per_engine)
    return width * parameter_count(config) / devices + PROCESS_BYTES, cache / devices
