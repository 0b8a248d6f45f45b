"""Chooses the kernels of a model, as --kernels says."""

import logging
from typing import Any

import torch

from relax.backends.torch.kernels import Kernels, in_llama_family
from relax.backends.torch.native.kernels import NativeKernels, NativeLlamaKernels
from relax.errors import UsageError

logger = logging.getLogger(__name__)

Heads = set[tuple[torch.Size, ...]]
"""The shapes of one token's query, key and value, for each kind of layer."""


def first_kernels(model: Any, choice: str, device: torch.device, dtype: torch.dtype, *, own_layers: bool) -> Kernels:
    """Those for the model's first pass. `own_layers`: ours would skip something, such as a hook or a window."""
    if device.type == "cpu" and dtype == torch.float32 and choice in ("auto", "native"):
        return NativeLlamaKernels(model) if in_llama_family(model) and not own_layers else NativeKernels(model)
    if choice == "native":
        given = f"{str(dtype).removeprefix('torch.')} on {device.type}"
        raise UsageError(f"--kernels native computes in float32 on a CPU, not in {given}. Use --kernels auto.")
    return Kernels(model)


def triton_kernels(model: Any, heads: Heads, device: torch.device, dtype: torch.dtype) -> Kernels | str:
    """Returns the reason if they cannot be used."""
    (query, key, value), *others = heads
    if others or key != value:
        return "its heads are not all of one size"
    try:
        from relax.backends.torch.triton import products, tiles, trial
        from relax.backends.torch.triton.attention import HeadShape
        from relax.backends.torch.triton.kernels import TritonKernels

        if device.type == "cuda":
            products.turn_off_split_k()
        elif not tiles.INTERPRETED:
            return "on a CPU they run only under TRITON_INTERPRET=1"
        shape = HeadShape(query[0], key[0], key[1], dtype)
        return trial.find_fault(model, shape, device) or TritonKernels(model, shape, device)
    except Exception as error:  # Triton may be missing, or fail to compile for this device or this shape.
        logger.debug("The trial of the Triton kernels failed.", exc_info=True)
        return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"
    finally:
        torch.cuda.empty_cache()
