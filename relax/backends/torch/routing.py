"""Records the experts that a mixture-of-experts model chooses, and makes it choose them again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from relax.sample import Ints


@contextmanager
def _hooked(model: Any, hook: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for index, layer in enumerate(model.base_model.layers):
            if router := getattr(layer.mlp, "gate", None):
                stack.enter_context(router.register_forward_hook(partial(hook, index)))
        yield


@contextmanager
def recording(model: Any) -> Iterator[list[torch.Tensor]]:
    """The list receives a [tokens, top k] tensor for each layer. That of a dense layer is all 0, as in SGLang."""
    chosen: dict[int, torch.Tensor] = {}
    layers: list[torch.Tensor] = []
    with _hooked(model, lambda layer, router, inputs, output: chosen.update({layer: output[2]})):
        yield layers
    dense = torch.zeros_like(chosen[min(chosen)])
    layers += [chosen.get(layer, dense) for layer in range(len(model.base_model.layers))]


@contextmanager
def replaying(model: Any, experts: Ints) -> Iterator[None]:
    """Uses `experts`, [tokens, layers, top k], with the model's own weights for them, so the router still learns."""
    forced = torch.tensor(experts, dtype=torch.int64, device=model.device)

    def choose(layer: int, router: Any, inputs: Any, output: Any) -> tuple[torch.Tensor, ...]:
        logits = output[0]
        weights = logits.softmax(-1, dtype=torch.float32).gather(-1, forced[:, layer])
        if router.norm_topk_prob:
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights.to(logits.dtype), forced[:, layer]

    with _hooked(model, choose):
        yield
