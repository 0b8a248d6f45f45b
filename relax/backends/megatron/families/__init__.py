"""The model families. Each module here declares one, as `FAMILY`, and nothing else needs to name it."""

import functools
import importlib
import pkgutil
from dataclasses import replace
from typing import Any

from relax.backends.megatron.architecture import Architecture, Family, rope
from relax.backends.quantization import unreadable_quantization
from relax.errors import UsageError

_STATIC_ROPE = ("default", "linear", "llama3", "yarn")
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}


@functools.cache
def families() -> dict[str, Family]:
    """By model type."""
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {kind: module.FAMILY for module in modules for kind in module.FAMILY.model_types}


def describe(config: Any) -> Architecture | None:
    """None for a model of no known family, and for one that brings its own code."""
    if not (family := families().get(config.model_type)) or not type(config).__module__.startswith("transformers."):
        return None
    # Of a model with a vision tower, the outer config says whether the embeddings are tied.
    return replace(family.describe(config.get_text_config()), tied=bool(config.tie_word_embeddings))


def for_megatron(config: Any) -> Architecture:
    """Refuses a model that the trainer would compute differently from transformers."""
    refused, instead = "--train-backend megatron does not support", "Use --train-backend torch."
    if not (model := describe(config)):
        if config.model_type in families():
            raise UsageError(
                f"{refused} a model's own code. Leave out --trust-remote-code: {config.model_type} needs none."
            )
        name = (getattr(config, "architectures", None) or [config.model_type])[0]
        known = ", ".join(dict.fromkeys(family.name for family in families().values()))
        raise UsageError(
            f"{refused} the architecture {name} (model_type {config.model_type!r} in config.json). "
            f"It supports {known}. {instead}"
        )
    family = families()[config.model_type]
    if feature := unreadable_quantization(config) or _unsupported(config.get_text_config(), family, model):
        raise UsageError(f"{refused} {family.name} with {feature} in config.json. {instead}")
    return model


def _unsupported(config: Any, family: Family, model: Architecture) -> str | None:
    for key, value in {"hidden_act": "silu", **family.fixed}.items():
        if (given := getattr(config, key, None)) not in (None, value):
            return f"{key} {given!r}"
    if (kind := rope(config).get("rope_type", "default")) not in _STATIC_ROPE:
        return f"rope_type {kind!r}"
    rotated = rope(config).get("partial_rotary_factor", 1.0)
    mixers = [layer.mixer for layer in model.layers if hasattr(layer.mixer, "rotary_dim")]
    if any(getattr(mixer, "rotary_share", 1.0) != rotated for mixer in mixers):
        return f"partial_rotary_factor {rotated}"
    unknown = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    return f"{min(unknown)} in layer_types" if unknown else None
