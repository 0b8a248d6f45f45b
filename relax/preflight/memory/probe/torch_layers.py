"""Runs the first layers of the torch trainer's model, on the kernels that it would choose, without any weights."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from relax.backends import sizes
from relax.backends.packing import Pack
from relax.backends.skeleton import blocks, skeleton
from relax.backends.torch.native import products
from relax.backends.torch.network import Network
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.preflight.memory.probe import LayerBytes
from relax.preflight.memory.probe.counting import Counter, as_on_a_gpu, count, tokens_for

VOCABULARY = 16


def _hollow(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _model(config: Any, dtype: torch.dtype, depth: int) -> Any:
    text = config.get_text_config()
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = depth, VOCABULARY, None
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(text, name, None):
            setattr(text, name, kinds[:depth])
    model = skeleton(config)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(_hollow(parameter.shape, dtype)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    return model.eval()


@contextlib.contextmanager
def _without_launching_triton() -> Iterator[None]:
    """The code around the kernels still allocates their results, and keeps what their backward pass needs."""

    def stacked(weights: Any) -> torch.Tensor:
        return _hollow((sum(map(len, weights)), weights[0].shape[1]), weights[0].dtype)

    with (
        mock.patch("triton.runtime.jit.JITFunction.run", lambda *_, **__: None),
        mock.patch("relax.backends.torch.triton.trial.find_fault", lambda *_: None),
        mock.patch("relax.backends.torch.triton.products.stacked", stacked),
        mock.patch("relax.backends.torch.triton.tiles.INTERPRETED", True),
    ):
        yield


def _network(settings: Settings, config: Any, depth: int, kernels: str, hooked: bool) -> Network:
    model = _model(copy.deepcopy(config), getattr(torch, settings.dtype), depth)
    with Counter(model):
        return Network(model, settings.replace(kernels=kernels), "trainer", torch.device("cpu"), hooked=hooked)


def measure(
    options: dict[str, Any], config: Any, places: tuple[int, ...], on_gpu: bool, hooked: bool
) -> tuple[str, list[LayerBytes]]:
    """The kernels' class, and what each of the layers at `places` adds to those before it."""
    settings, network, results = Settings(**options), None, []
    build = functools.partial(_network, settings, config, max(places) + 1, hooked=hooked)
    with contextlib.ExitStack() as stack:
        # These choose other ways to multiply by the number of rows, which the counter would not recognise.
        stack.enter_context(mock.patch.multiple(products, HAS_MKL=False, HAS_ONEDNN=False))
        if on_gpu:
            stack.enter_context(as_on_a_gpu(getattr(torch, settings.dtype)))
        if on_gpu and settings.kernels != "torch":
            with contextlib.suppress(ImportError, UsageError):
                stack.enter_context(_without_launching_triton())
                network = build("triton")
        network = network or build("torch" if on_gpu else settings.kernels)
        model, tokens = network.model, tokens_for(sizes.architecture(config))
        pack, layers = Pack.of([np.zeros(tokens, np.int64)]), blocks(model)
        (stack_of_layers,) = (each for each in model.modules() if list(each.children()) == layers)

        def forward() -> torch.Tensor:
            if network.fast:
                return network.hidden(pack, range(tokens))
            return model.base_model(input_ids=network.tensor(pack.tokens[None]), use_cache=False).last_hidden_state

        def run(depth: int) -> LayerBytes:
            del stack_of_layers[:]
            stack_of_layers.extend(layers[:depth])
            return count(model, forward, model.get_input_embeddings().weight, tokens)

        for place in places:
            before, after = run(place), run(place + 1)
            results.append(LayerBytes(after.kept - before.kept, after.peak - before.kept))
    return type(network.kernels).__name__ if network.fast else "plain", results
