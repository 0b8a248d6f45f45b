"""Lets SGLang's wheel, which is built for GPUs, run on an x86 CPU. Importing this module applies it.

Without its compiled kernels SGLang computes with plain torch, but it still looks some of them up. This supplies the
names and nothing else: a kernel that is really called raises, and no arithmetic is replaced.
"""

import importlib.metadata
import importlib.util
import multiprocessing
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import NoReturn

import torch

KERNELS = "sgl_kernel"
LOOKED_UP = (
    "apply_rotary_pos_emb_cpu",
    "conv3d_embed_cpu",
    "flash_attn_varlen_func",
    "fused_gdn_gating_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_mul_cpu",
)


class AbsentKernels:
    """An import hook under which every module of the kernel package exists, and holds whatever is asked of it."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        # SGLang has its own substitute for scalar_type, which it uses if the import fails.
        if name.partition(".")[0] != KERNELS or name.endswith(".scalar_type"):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> Callable[..., NoReturn]:
            def kernel(*_: object, **__: object) -> NoReturn:
                raise NotImplementedError(f"SGLang needs {module.__name__}.{name} here, which a CPU install lacks.")

            if name.startswith("__"):
                raise AttributeError(name)
            return kernel

        vars(module)["__getattr__"] = look_up


if importlib.util.find_spec(KERNELS) is None:
    sys.meta_path.append(AbsentKernels())
    for operator in LOOKED_UP:
        torch.library.define(f"{KERNELS}::{operator}", "(Tensor input) -> Tensor")
    # PyPI's torchvision cannot load its extension beside a CPU build of torch, yet refers to two operators in it.
    if torch.version.cuda is None and "+cpu" not in importlib.metadata.version("torchvision"):
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")

# Routing replay asks for its host buffer to be pinned, which means nothing without a GPU. 0 is success.
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)

# SGLang spawns its workers because CUDA cannot be forked. On a CPU a fork spares each of them the imports.
multiprocessing.set_start_method("fork", force=True)
vars(multiprocessing)["set_start_method"] = lambda *_, **__: None

# Its torch attention cannot take latent attention's expanded keys, so this picks its other form, the absorbed one.
_dispatch = importlib.import_module("sglang.srt.models.deepseek_common.attention_backend_handler")
_dispatch.AttentionBackendRegistry.register("torch_native", lambda *_: _dispatch.AttnForwardMethod.MLA)

# Data-parallel attention pads a batch with sequences of this length, which only its compiled CPU attention states.
_attention = importlib.import_module("sglang.srt.layers.attention.torch_native_backend").TorchNativeAttnBackend
_attention.get_cpu_graph_seq_len_fill_value = lambda _: 1
