"""Imports everything that the trainer uses from megatron-core, without its warnings about optional packages."""

import importlib.util
import logging
import warnings

import torch

from relax.errors import UsageError

if importlib.util.find_spec("megatron") is None:
    raise UsageError("--train-backend megatron needs megatron-core. Install it with: pip install 'relax-rl[megatron]'")

if not torch.cuda.is_available():
    from relax.backends.megatron import cpu_shim

    cpu_shim.before_import()

for _noisy_logger in ("megatron", "torch.utils.cpp_extension"):
    logging.getLogger(_noisy_logger).setLevel(logging.ERROR)

with warnings.catch_warnings(action="ignore"):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import HAVE_TE, get_gpt_decoder_block_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.attention import SelfAttention
    from megatron.core.transformer.enums import AttnBackend
    from megatron.core.transformer.moe import fused_a2a, moe_utils
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

# Megatron calls two collectives by names that torch has deprecated, and torch says so on every call.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
# Without Transformer Engine, the router of 0.16 reads this name before anything has defined it.
vars(moe_utils).setdefault("te_general_gemm", None)
HAVE_DEEP_EP = fused_a2a.HAVE_DEEP_EP

__all__ = [
    "HAVE_DEEP_EP",
    "HAVE_TE",
    "AttnBackend",
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "GPTModel",
    "ModuleSpec",
    "OptimizerConfig",
    "PackedSeqParams",
    "SelfAttention",
    "TransformerConfig",
    "finalize_model_grads",
    "get_forward_backward_func",
    "get_gpt_decoder_block_spec",
    "get_megatron_optimizer",
    "get_transformer_layer_offset",
    "parallel_state",
    "quick_gelu",
    "tensor_parallel",
]
