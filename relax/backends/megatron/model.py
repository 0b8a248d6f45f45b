"""Megatron's GPTModel, shaped by a Hugging Face config, that scores packed sequences."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from relax.backends.attention import PackAttention
from relax.backends.megatron import core
from relax.backends.megatron.architecture import Architecture, rope
from relax.backends.megatron.local_layers import Attention, PackParams, RMSNorm
from relax.backends.megatron.logprobs import log_probs_and_entropy
from relax.backends.megatron.microbatch import MicroBatch
from relax.backends.megatron.replay import Replay
from relax.config.settings import Settings
from relax.errors import UsageError


def uses_transformer_engine(settings: Settings, device: str) -> bool:
    if device == "cpu" or settings.transformer_impl == "local":
        return False
    if settings.transformer_impl == "transformer_engine" and not core.HAVE_TE:
        raise UsageError(
            "--transformer-impl transformer_engine needs Transformer Engine. Install it with: "
            "pip install --no-build-isolation 'transformer-engine[pytorch]'"
        )
    return core.HAVE_TE


def _rotary(hf_config: PreTrainedConfig, head_dim: int) -> tuple[torch.Tensor, float]:
    """RoPE's frequencies and its factor on queries and keys. Megatron hard-codes all but one of Llama 3's constants."""
    kind = rope(hf_config).get("rope_type", "default")
    if kind != "default":
        return ROPE_INIT_FUNCTIONS[kind](hf_config)
    return 1.0 / rope(hf_config)["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim), 1.0


def transformer_config(settings: Settings, hf_config: PreTrainedConfig, device: str) -> core.TransformerConfig:
    model = Architecture.of(hf_config)
    dtype = getattr(torch, settings.dtype_on(device))
    use_te = uses_transformer_engine(settings, device)
    tp = settings.tensor_model_parallel_size
    options: dict[str, Any] = {}
    if settings.recompute == "full":
        options["recompute_method"] = settings.recompute_method
        options["recompute_num_layers"] = settings.recompute_num_layers
    elif settings.recompute == "selective":
        # Megatron recomputes these two only with Transformer Engine, and the second only in a grouped product.
        possible = {"layernorm": use_te, "moe_act": use_te and settings.moe_grouped_gemm and model.experts}
        options["recompute_modules"] = [name for name in settings.recompute_modules if possible.get(name, True)]
    if model.experts:
        options |= {
            "num_moe_experts": model.experts,
            "moe_ffn_hidden_size": model.expert_ffn,
            "moe_layer_freq": [int(has_experts) for has_experts in model.has_experts],
            "moe_router_topk": model.top_k,
            "moe_router_pre_softmax": not hf_config.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": settings.moe_router_dtype,
            "moe_grouped_gemm": use_te and settings.moe_grouped_gemm,
            "moe_permute_fusion": use_te and settings.moe_permute_fusion,
            "expert_model_parallel_size": settings.expert_model_parallel_size,
            "expert_tensor_parallel_size": settings.expert_tensor_ranks,
        }
    flex = settings.moe_token_dispatcher_type == "flex" or settings.moe_enable_deepep
    spread = model.experts and settings.expert_model_parallel_size > 1
    deep_ep = flex and spread and device != "cpu" and core.HAVE_DEEP_EP
    return core.TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        softmax_scale=model.head_dim**-0.5 * _rotary(hf_config, model.head_dim)[1] ** 2,
        normalization="RMSNorm",
        layernorm_epsilon=hf_config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=model.qkv_bias,
        qk_layernorm=model.qk_norm,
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
        apply_rope_fusion=use_te and not settings.no_rope_fusion,
        bias_activation_fusion=use_te,
        # With these two, Megatron sums gradients over micro-batches and ranks, and does not average them.
        calculate_per_token_loss=True,
        finalize_model_grads_func=lambda chunks, _, **kwargs: core.finalize_model_grads(chunks, None, **kwargs),
        **options,
    )


def _block_spec(config: core.TransformerConfig) -> Any:
    use_te = config.transformer_impl == "transformer_engine"
    spec = core.get_gpt_decoder_block_spec(config, use_transformer_engine=use_te, normalization="RMSNorm")
    if not use_te:
        spec.layer_norm = RMSNorm
        for layer in (layer.submodules for layer in spec.layer_specs):
            layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
            attention = layer.self_attention.submodules
            attention.core_attention = Attention
            if config.qk_layernorm:
                attention.q_layernorm = attention.k_layernorm = RMSNorm
    return spec


class Model(core.GPTModel):
    """This rank's part of a model, with its weights yet to be loaded."""

    def __init__(self, settings: Settings, hf_config: PreTrainedConfig, device: str, replay: bool = False) -> None:
        config, shape = transformer_config(settings, hf_config, device), Architecture.of(hf_config)
        tp, scores = config.tensor_model_parallel_size, settings.algorithm_spec.trains_scorer
        super().__init__(
            config,
            _block_spec(config),
            vocab_size=-(-shape.vocabulary // tp) * tp,
            max_sequence_length=hf_config.max_position_embeddings,
            pre_process=core.parallel_state.is_pipeline_first_stage(),
            post_process=core.parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=shape.tied and not scores,
            position_embedding_type="rope",
        )
        self.scores = scores
        if scores and self.post_process:  # Each tensor-parallel rank holds the full score head.
            self.output_layer = torch.nn.Linear(shape.hidden, 1, bias=False, dtype=config.params_dtype)
        self.to(device)
        if config.recompute_method == "uniform":  # Megatron overruns the stage unless the runs divide its layers.
            lengths = range(1, config.recompute_num_layers + 1)
            config.recompute_num_layers = max(length for length in lengths if len(self.decoder.layers) % length == 0)
        self.shape, self.device = shape, torch.device(device)
        self.temperature = settings.rollout_temperature
        self.frequencies = _rotary(hf_config, shape.head_dim)[0].repeat(2).to(device)
        self.replay = Replay(self.decoder.layers, shape) if replay else None

    def forward(self, part: MicroBatch) -> torch.Tensor:
        """This stage's hidden states. `GPTModel.forward` cannot share prefixes, and computes every token's logits."""
        params = PackParams(
            attention=PackAttention(part.pack, self.device, self.config.params_dtype), unpadded=len(part.pack.tokens)
        )
        if part.bounds is None:
            positions = np.pad(part.pack.positions, (0, len(part.tokens) - params.unpadded))
        else:
            params.qkv_format = "thd"
            params.cu_seqlens_q = params.cu_seqlens_kv = self._tensor(part.bounds.astype(np.int32))
            params.max_seqlen_q = params.max_seqlen_kv = int(np.diff(part.bounds).max())
            positions = np.arange(params.max_seqlen_q)  # In this format, Megatron looks up each token's own.
        angles = torch.outer(self._tensor(positions).float(), self.frequencies)[:, None, None]
        if self.replay and part.experts is not None:
            group = self.pg_collection.tp  # Under sequence parallelism, a router sees one slice of the tokens.
            self.replay.experts = self._tensor(np.split(part.experts, group.size())[group.rank()])
        embedded = self.embedding(self._tensor(part.tokens)[None], None) if self.pre_process else None
        hidden = self.decoder(embedded, attention_mask=None, rotary_pos_emb=angles, packed_seq_params=params)
        if self.replay:
            self.replay.restore_on_backward(hidden)
        return hidden

    def score(
        self, part: MicroBatch, hidden: torch.Tensor, differentiate_entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """On the last stage: the log-prob and entropy of every target of the micro-batch, whichever rank holds it."""
        if self.config.sequence_parallel:
            hidden = core.tensor_parallel.gather_from_sequence_parallel_region(hidden, not self.scores)
        elif not self.scores:
            hidden = core.tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        states = hidden[:, 0].index_select(0, self._tensor(part.rows))
        mine = self._scores(states) if self.scores else self._log_probs(states, part, differentiate_entropy)
        # Every context-parallel rank then takes the same loss, and keeps the gradient of its own tokens alone.
        spread = mine[0].new_zeros(2, part.target_count).index_copy(1, self._tensor(part.slots), torch.stack(mine))
        reduced = core.tensor_parallel.reduce_from_tensor_model_parallel_region(spread, group=self.pg_collection.cp)
        return reduced[0], reduced[1] if differentiate_entropy else reduced[1].detach()

    def _scores(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores = states.float() @ self.output_layer.weight[0].float()
        return scores, torch.zeros_like(scores)

    def _log_probs(
        self, states: torch.Tensor, part: MicroBatch, differentiate_entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return log_probs_and_entropy(
            states,
            self.shared_embedding_or_output_weight() if self.shape.tied else self.output_layer.weight,
            self._tensor(part.labels),
            vocabulary=self.shape.vocabulary,
            temperature=self.temperature,
            group=self.pg_collection.tp,
            differentiate_entropy=differentiate_entropy,
        )

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)
