"""Turns a model's declaration into Megatron's config and layer spec."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F

from relax.backends.megatron import blocks, core
from relax.backends.megatron.architecture import Architecture, Layer
from relax.backends.megatron.layers import mixers
from relax.backends.megatron.layers.local import CoreAttention, RMSNorm
from relax.backends.megatron.layers.shared_heads import SharedHeadAttention
from relax.backends.megatron.layout import expert_tensor_ranks
from relax.config.settings import Settings
from relax.errors import UsageError

OWN_MIXERS: dict[type, Any] = {blocks.LatentAttention: mixers.LatentAttention, blocks.DeltaNet: mixers.DeltaNet}


def uses_transformer_engine(settings: Settings, device: str) -> bool:
    if device == "cpu" or settings.transformer_impl == "local":
        return False
    if settings.transformer_impl == "transformer_engine" and not core.HAVE_TE:
        raise UsageError(
            "--transformer-impl transformer_engine needs Transformer Engine. Install it with: "
            "pip install --no-build-isolation 'transformer-engine[pytorch]'"
        )
    return core.HAVE_TE


def _attention_options(model: Architecture, rope_factor: float, tp: int) -> dict[str, Any]:
    if not (block := model.first(blocks.Attention)):
        return {"num_attention_heads": tp, "kv_channels": 2}  # Megatron insists on them, and no layer reads them.
    return {
        "num_attention_heads": block.heads,
        "num_query_groups": block.kv_heads,
        "kv_channels": block.head_dim,
        "softmax_scale": block.head_dim**-0.5 * rope_factor**2,
        "add_qkv_bias": block.qkv_bias,
        "qk_layernorm": block.qk_norm,
        "attention_output_gate": block.gated,
    }


def _expert_options(settings: Settings, model: Architecture, use_te: bool) -> dict[str, Any]:
    if not (block := model.experts):
        return {}
    clamped = {"activation_func": core.quick_gelu, "activation_func_clamp_value": block.clamp, "glu_linear_offset": 1.0}
    return (clamped if block.clamp else {}) | {
        "num_moe_experts": block.count,
        "moe_ffn_hidden_size": block.width,
        "moe_layer_freq": list(map(int, model.has_experts)),
        "moe_router_topk": block.top_k,
        "moe_router_pre_softmax": True,  # The routing is ours, and without this Megatron refuses a top k of 1.
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": settings.moe_router_dtype or ("fp32" if block.scoring == "sigmoid" else None),
        "moe_shared_expert_intermediate_size": block.shared_width or None,
        "moe_shared_expert_gate": block.shared_gated,
        "moe_grouped_gemm": use_te and settings.moe_grouped_gemm,
        "moe_permute_fusion": use_te and settings.moe_permute_fusion,
        "expert_model_parallel_size": settings.expert_model_parallel_size,
        "expert_tensor_parallel_size": expert_tensor_ranks(settings, model),
        "add_bias_linear": block.biased,
        "bias_activation_fusion": use_te and not block.biased,
    }


def _recompute_options(settings: Settings, model: Architecture, use_te: bool) -> dict[str, Any]:
    if settings.recompute == "full":
        return {"recompute_method": settings.recompute_method, "recompute_num_layers": settings.recompute_num_layers}
    # Megatron recomputes these two only with Transformer Engine, and the second only in a grouped product.
    possible = {"layernorm": use_te, "moe_act": use_te and settings.moe_grouped_gemm and model.experts}
    modules = [name for name in settings.recompute_modules if possible.get(name, True)]
    return {"recompute_modules": modules} if settings.recompute else {}


def transformer_config(
    settings: Settings, model: Architecture, rope_factor: float, device: str, *, mrope: bool = False
) -> Any:
    """`mrope`: tokens have angles of their own, which the fused RoPE would not read."""
    dtype, use_te = getattr(torch, settings.dtype_on(device)), uses_transformer_engine(settings, device)
    tp, mlp = settings.tensor_model_parallel_size, model.first(blocks.Mlp) or model.experts
    assert mlp
    flex = settings.moe_token_dispatcher_type == "flex" or settings.moe_enable_deepep
    deep_ep = flex and settings.expert_model_parallel_size > 1 and device != "cpu" and core.HAVE_DEEP_EP
    options = {"activation_func": F.silu, "add_bias_linear": False, "bias_activation_fusion": use_te}
    options |= _attention_options(model, rope_factor, tp) | _expert_options(settings, model, use_te)
    return core.TransformerConfig(
        num_layers=len(model.layers),
        hidden_size=model.hidden,
        ffn_hidden_size=mlp.width,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=model.zero_centred_norms,
        gated_linear_unit=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1 and bool(settings.sequence_parallel or model.experts),
        pipeline_model_parallel_size=settings.pipeline_model_parallel_size,
        num_layers_in_first_pipeline_stage=settings.decoder_first_pipeline_num_layers,
        num_layers_in_last_pipeline_stage=settings.decoder_last_pipeline_num_layers,
        context_parallel_size=settings.context_parallel_size,
        variable_seq_lengths=True,
        recompute_granularity=settings.recompute,
        moe_token_dispatcher_type="flex" if deep_ep else "alltoall",
        transformer_impl="transformer_engine" if use_te else "local",
        attention_backend=core.AttnBackend[settings.attention_backend],
        apply_rope_fusion=use_te and not (settings.no_rope_fusion or mrope),
        # With these two, Megatron sums gradients over micro-batches and ranks, and does not average them.
        calculate_per_token_loss=True,
        finalize_model_grads_func=lambda chunks, _, **kwargs: core.finalize_model_grads(chunks, None, **kwargs),
        **options | _recompute_options(settings, model, use_te),
    )


def uses_te_attention(config: core.TransformerConfig, layer: Layer, rope_factor: float) -> bool:
    """Transformer Engine's attention is used for the plain kind only."""
    block = layer.mixer
    if config.transformer_impl != "transformer_engine" or not isinstance(block, blocks.Attention):
        return False
    return not (block.window or block.sinks) and (rope_factor == 1 or block.rotary_share == 1)


def block_spec(config: core.TransformerConfig, model: Architecture, rope_factor: float) -> Any:
    """Of this pipeline stage."""
    use_te = config.transformer_impl == "transformer_engine"
    spec = core.get_gpt_decoder_block_spec(config, use_transformer_engine=use_te, normalization="RMSNorm")
    spec.layer_norm = spec.layer_norm if use_te else RMSNorm
    layers = model.layers[core.get_transformer_layer_offset(config) :]
    spec.layer_specs = list(map(_unshared, spec.layer_specs))
    for parts, layer in zip((each.submodules for each in spec.layer_specs), layers, strict=False):
        if not use_te:
            parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
        if not isinstance(layer.mixer, blocks.Attention):
            parts.input_layernorm = RMSNorm  # Transformer Engine's is a part of the attention that this replaces.
            parts.self_attention = core.ModuleSpec(OWN_MIXERS[type(layer.mixer)], params={"block": layer.mixer})
            continue
        parts.self_attention = _unshared(parts.self_attention)
        if layer.mixer.kv_heads < config.tensor_model_parallel_size:
            parts.self_attention.module = SharedHeadAttention
        attention = parts.self_attention.submodules
        if not uses_te_attention(config, layer, rope_factor):
            attention.core_attention = functools.partial(CoreAttention, layer.mixer, rope_factor)
        if layer.mixer.qk_norm and not use_te:
            attention.q_layernorm = attention.k_layernorm = RMSNorm
    return spec


def _unshared(spec: Any) -> Any:
    """Megatron gives all the layers of a kind the same spec."""
    spec = copy.copy(spec)
    spec.submodules = copy.copy(spec.submodules)
    return spec
