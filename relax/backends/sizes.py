"""Estimates of a model's parameters, activations and arithmetic, from its config alone.

They come from its family's declaration. A model of no known family is taken to be like Llama.
"""

from typing import Any

from relax.backends.megatron.architecture import Architecture, Layer
from relax.backends.megatron.blocks import Attention, Experts, LatentAttention, Mlp
from relax.backends.megatron.families import describe
from relax.backends.models import deep_stack_levels, has_towers
from relax.config.settings import Settings

GATHERED_VALUES = 2**27
"""The most values of a layer's experts that the Megatron trainer joins at once, unless one expert has more."""


def architecture(config: Any) -> Architecture:
    if model := describe(config):
        return model
    config = config.get_text_config()
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or hidden // heads
    attention = Attention(heads, getattr(config, "num_key_value_heads", None) or heads, size)
    mlp: Mlp | Experts = Mlp(getattr(config, "intermediate_size", None) or 8 * hidden // 3)
    if experts := getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 0):
        width = getattr(config, "moe_intermediate_size", None) or mlp.width
        mlp = Experts(experts, width, getattr(config, "num_experts_per_tok", None) or 1)
    tied = getattr(config, "tie_word_embeddings", False)
    return Architecture(hidden, config.vocab_size, 0.0, (Layer(attention, mlp),) * config.num_hidden_layers, tied=tied)


def head_size(config: Any) -> int:
    config = config.get_text_config()
    return config.vocab_size * config.hidden_size


def parameter_count(config: Any) -> int:
    """Of the language model."""
    return architecture(config).parameters


def tower_parameters(config: Any) -> dict[str, int]:
    """Of each of Qwen's towers, counting only matrices."""
    counts: dict[str, int] = {}
    if not has_towers(config):
        return counts
    if hasattr(vision := config.vision_config, "spatial_merge_size"):
        width, merged = vision.hidden_size, vision.hidden_size * vision.spatial_merge_size**2
        inputs = vision.num_position_embeddings + 3 * vision.temporal_patch_size * vision.patch_size**2
        mergers = (1 + deep_stack_levels(config)) * merged * (merged + vision.out_hidden_size)
        counts["vision"] = width * (inputs + vision.depth * (4 * width + 2 * vision.intermediate_size)) + mergers
    if audio := getattr(config, "audio_config", None):
        width, channels = audio.d_model, audio.downsample_hidden_size
        layers = audio.encoder_layers * (4 * width + 2 * audio.encoder_ffn_dim)
        ends = channels * audio.num_mel_bins // 8 + width + audio.output_dim
        counts["audio"] = width * (layers + ends) + 18 * channels**2
    return counts


def parameters_with_towers(config: Any) -> int:
    return parameter_count(config) + sum(tower_parameters(config).values())


def cached_values(config: Any, *, latent: bool) -> int:
    """The keys and values of one token. `latent`: the engine keeps latent attention's in their compressed form."""
    return sum(
        mixer.attended_values if isinstance(mixer, LatentAttention) and not latent else mixer.cached_values
        for mixer, _ in architecture(config).layers
    )


def activation_values(config: Any, *, recompute: bool) -> int:
    """What one token keeps for the backward pass."""
    model = architecture(config)
    layers = [6 * model.hidden + 4 * mixer.activations // 3 + 4 * mlp.active_width for mixer, mlp in model.layers]
    return 2 * model.hidden * len(layers) + max(layers) if recompute else sum(layers)


def forward_flops(config: Any, tokens: float, attended: float, projected: float) -> float:
    """`attended`: the pairs of a query and a key. `projected`: the tokens whose logits are computed.

    A windowed layer is counted as if every token saw a whole window, unless that is more than all the pairs.
    """
    model, attention = architecture(config), 0.0
    for mixer, _ in model.layers:
        window = getattr(mixer, "window", None)
        attention += mixer.attended_values * (min(attended, tokens * window) if window else attended)
    return 2 * (tokens * model.active_in_layers + projected * head_size(config) + attention)


def value_bytes(settings: Settings, on_gpu: bool) -> int:
    return 4 if settings.dtype_on("cuda" if on_gpu else "cpu") == "float32" else 2


def trainer_state_bytes(settings: Settings, config: Any, ranks: int, width: int) -> float:
    """A torch trainer rank's weights, gradients and optimizer, with those of its critic and its reference."""
    trained = 16 + (width if width < 4 else 0)  # Master, gradient and two moments.
    if settings.lora_rank or settings.optimizer_in_backward:
        trained = (4 if ranks > 1 else width) if settings.lora_rank else trained - 4
    held = trained * (1 + settings.algorithm_spec.use_critic) + width * settings.loads_reference
    return held * parameters_with_towers(config) / ranks
