"""The activations of each kind of layer: counted by running it, or else roughly from its widths."""

import functools
import importlib.util
from dataclasses import replace
from typing import Any, NamedTuple

from relax.backends import sizes
from relax.backends.megatron.architecture import Architecture, Layer
from relax.backends.megatron.layout import Layout
from relax.preflight.memory.job import Job, Shape
from relax.preflight.memory.probe import LayerBytes, probe

# In the rough figures: a layer's peak over what it keeps, and transformers' layers over the torch trainer's own.
ROUGH_FACTOR = 1.5

Options = tuple[tuple[str, Any], ...]


class Layers(NamedTuple):
    by_kind: list[LayerBytes]
    counted: bool
    kernels: str = "Kernels"
    """The torch trainer's class of them, or `plain`."""


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _dtype(job: Job) -> str:
    return job.settings.dtype_on("cuda" if job.layout.trainer_on_gpu else "cpu")


def stream_bytes(job: Job, layout: Layout) -> float:
    """Of one token between two of Megatron's layers."""
    is_split = job.settings.sequence_parallel or job.shape.architecture.experts
    return job.width * job.shape.hidden / (layout.tp if is_split else 1)


@functools.cache
def _count_megatron(shape: Shape, options: Options, on_gpu: bool) -> list[LayerBytes] | None:
    models = (replace(shape.architecture, layers=(layer,)) for layer in shape.kinds)
    counts = [_count_megatron_layer(model, options, on_gpu) for model in models]
    return counts if all(counts) else None


@functools.cache
def _count_megatron_layer(model: Architecture, options: Options, on_gpu: bool) -> Any:
    experts = {} if model.experts else {"expert_model_parallel_size": 1, "expert_tensor_parallel_size": None}
    return probe("megatron", dict(options) | experts, model, on_gpu)


def megatron_layers(job: Job, layout: Layout) -> Layers:
    settings = job.settings
    has_te = settings.transformer_impl == "auto" and _is_installed("transformer_engine")
    uses_te = job.layout.trainer_on_gpu and (has_te or settings.transformer_impl == "transformer_engine")
    options = {
        "transformer_impl": "transformer_engine" if uses_te else "local",
        "dtype": _dtype(job),
        "tensor_model_parallel_size": layout.tp,
        "sequence_parallel": layout.tp > 1 and bool(settings.sequence_parallel or job.shape.architecture.experts),
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": min(layout.ep, 2),  # A rank gets as many tokens as it sends, among any number.
        "expert_tensor_parallel_size": layout.etp,
        "recompute_activations": settings.recompute == "selective",
        "recompute_modules": tuple(settings.recompute_modules),
    }
    can_count = job.counted and _is_installed("megatron")
    if can_count and (counts := _count_megatron(job.shape, tuple(options.items()), job.layout.trainer_on_gpu)):
        return Layers(counts, True)

    def rough(layer: Layer) -> LayerBytes:
        routed = getattr(layer.mlp, "top_k", 0) * 2 * job.shape.hidden * layout.etp
        gathered = layer.mixer.cached_values * (layout.cp - 1)
        split = layer.mixer.activations + 4 * layer.mlp.active_width + routed + gathered
        kept = 4 * stream_bytes(job, layout) + job.width * split / layout.tp
        return LayerBytes(kept, ROUGH_FACTOR * kept)

    return Layers(list(map(rough, job.shape.kinds)), False)


@functools.cache
def _count_torch(shape: Shape, options: Options, on_gpu: bool, hooked: bool) -> Any:
    places = tuple(map(shape.layers.index, range(len(shape.kinds))))
    return probe("torch", dict(options), shape.config, places, on_gpu, hooked)


def torch_layers(job: Job) -> Layers:
    settings, shape = job.settings, job.shape
    lengths = {"rollout_max_prompt_len": max(job.prompt, 1), "rollout_max_response_len": max(job.response, 1)}
    options = tuple({"dtype": _dtype(job), "kernels": settings.kernels, **lengths}.items())
    on_gpu = job.layout.trainer_on_gpu
    hooked = on_gpu or job.layout.ranks > 1 or bool(settings.lora_rank) or settings.recompute == "full"
    if job.counted and (answer := _count_torch(shape, options, on_gpu, hooked)):
        return Layers(answer[1], True, answer[0])
    kept = ROUGH_FACTOR * job.width * sizes.activation_values(shape.config, recompute=False) / len(shape.layers)
    return Layers([LayerBytes(kept, ROUGH_FACTOR * kept)] * len(shape.kinds), False)
