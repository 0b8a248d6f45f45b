"""Runs one layer of the Megatron trainer as the first of its ranks would, with collectives that only allocate."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from relax.backends.attention import PackAttention
from relax.backends.delta_net.recurrence import PackRecurrence
from relax.backends.megatron import core
from relax.backends.megatron.architecture import Architecture
from relax.backends.megatron.layers.local import PackParams
from relax.backends.megatron.layers.router import install_routing
from relax.backends.megatron.layers.spec import block_spec, transformer_config
from relax.backends.megatron.layout import Layout
from relax.backends.megatron.microbatch import Packer
from relax.backends.megatron.process import building_on
from relax.config.settings import Settings
from relax.preflight.memory.probe import LayerBytes
from relax.preflight.memory.probe.counting import as_on_a_gpu, count, tokens_for
from relax.sample import Trajectory


@functools.lru_cache(maxsize=1)
def _join(layout: Layout) -> None:
    if dist.is_initialized():
        core.parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=layout.world, store=FakeStore())
    core.parallel_state.initialize_model_parallel(
        layout.tp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        create_gloo_process_groups=False,
    )
    core.tensor_parallel.model_parallel_cuda_manual_seed(0)


def _build(settings: Settings, model: Architecture, tokens: int) -> Any:
    """Each expert gets as many tokens as any other."""
    config = transformer_config(settings, model, 1.0, "cpu")
    # Transformer Engine runs only on a GPU. The fusion that comes with it, and saves the most, runs anywhere.
    config.bias_activation_fusion = settings.transformer_impl == "transformer_engine" and not config.add_bias_linear
    spec = block_spec(config, model, 1.0).layer_specs[0]
    layer = spec.module(config, spec.submodules)
    if experts := model.experts:
        turns = torch.arange(tokens // settings.tensor_model_parallel_size * experts.top_k)
        install_routing(layer.mlp.router, experts, lambda: turns.view(-1, experts.top_k) % experts.count)
        for expert in layer.mlp.experts.local_experts if experts.biased else []:
            expert.linear_fc2.register_forward_hook(lambda _, __, output: (output[0].clone(), output[1]))
    return layer, config


def measure(options: dict[str, Any], model: Architecture, on_gpu: bool) -> LayerBytes:
    """`model` has one layer, and `options` are settings."""
    settings, mixer = Settings(**options), model.layers[0].mixer
    if experts := model.experts:  # More experts would hold the same tokens.
        few = replace(experts, count=experts.top_k * settings.expert_model_parallel_size, groups=1, top_groups=1)
        model = replace(model, layers=(model.layers[0]._replace(mlp=few),))
    layout, dtype = Layout.of(settings, model, settings.model_parallel_ranks), getattr(torch, settings.dtype)
    tokens = tokens_for(model, layout.tp)
    with building_on(torch.device("cpu")):
        _join(layout)
        layer, config = _build(settings, model, tokens)

    length = tokens * layout.cp
    sequence = Trajectory(np.zeros(length + 1, np.int64), np.array([length]))
    part = Packer(share_prefixes=layout.cp == 1, cp=layout.cp).pack([sequence], [0])
    angles = torch.zeros(tokens, 1, getattr(mixer, "rotary_dim", 2) // 2)
    params = PackParams(
        attention=PackAttention(part.pack, "cpu", dtype),
        recurrence=PackRecurrence(part.whole, torch.device("cpu")),
        unpadded=tokens,
        rotation=torch.stack([angles, angles]).to(dtype),
    )
    # The layers of a micro-batch share their masks.
    params.attention._blocks(getattr(mixer, "window", None), getattr(mixer, "sinks", False))  # type: ignore[union-attr]
    rows = tokens // layout.tp if config.sequence_parallel else tokens
    leaf = torch.zeros(rows, 1, model.hidden, dtype=dtype, requires_grad=True)
    inputs = {"rotary_pos_emb": angles.repeat(1, 1, 2)[:, None], "packed_seq_params": params}
    with as_on_a_gpu(dtype) if on_gpu else contextlib.nullcontext():
        end = None if settings.recompute else leaf  # Megatron's recomputation takes only a whole backward pass.
        return count(layer, lambda: layer(leaf, attention_mask=None, **inputs)[0], end, tokens)
