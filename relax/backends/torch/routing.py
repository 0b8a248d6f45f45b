"""Records the experts that a mixture-of-experts model chooses, and makes it choose them again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from relax.backends.megatron.blocks import Experts
from relax.backends.megatron.families import describe
from relax.backends.routers import expert_weights
from relax.sample import Ints

_DECLARED: WeakKeyDictionary[Any, Experts] = WeakKeyDictionary()


def _experts(model: Any) -> Experts:
    if model not in _DECLARED:
        family = describe(model.config)
        assert family and family.experts, "routing is replayed only for the families that Relax knows"
        _DECLARED[model] = family.experts
    return _DECLARED[model]


@contextmanager
def _hooked(model: Any, hook: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for index, layer in enumerate(model.get_decoder().layers):
            if router := getattr(layer.mlp, _experts(model).router_name, None):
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
    layers += [chosen.get(layer, dense) for layer in range(len(model.get_decoder().layers))]


@contextmanager
def replaying(model: Any, experts: Ints) -> Iterator[None]:
    """Uses `experts`, [tokens, layers, top k], with the model's own weights for them, so the router still learns."""
    block, forced = _experts(model), torch.tensor(experts, dtype=torch.int64, device=model.device)

    def choose(layer: int, router: Any, inputs: Any, output: Any) -> tuple[torch.Tensor, ...]:
        return output[0], expert_weights(block, output[0], forced[:, layer]), forced[:, layer]

    with _hooked(model, choose):
        yield
