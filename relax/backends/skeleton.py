"""A transformers model without its weights, for the names and the shapes of its tensors."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

from relax.backends.models import quiet_transformers, sees_images
from relax.backends.quantization import without_quantization


def auto_class(config: Any, *, scores: bool) -> Any:
    if scores:
        return AutoModelForSequenceClassification
    return AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM


def skeleton(config: Any, *, scores: bool = False, trust_remote_code: bool = False) -> Any:
    quiet_transformers()
    with torch.device("meta"):
        kind = auto_class(config, scores=scores)
        return kind.from_config(without_quantization(config), trust_remote_code=trust_remote_code)


def blocks(model: Any) -> list[torch.nn.Module]:
    """The language model's layers."""
    count = model.config.get_text_config().num_hidden_layers
    lists = (m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count)
    return list(next(lists, []))
