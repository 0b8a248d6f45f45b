"""Faster fp32 matrix products on a CPU."""

import os
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

MAX_SMALL_ROWS = 64
ROW_BLOCK = 8
HAS_MKL = torch.backends.mkl.is_available()
# MKL uses AVX-512 only on Intel's processors. oneDNN, which torch also carries, uses it wherever it is.
HAS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")

# oneDNN and torch each cache kernels for the last 1,024 shapes, some 600 MB, although every micro-batch has a new
# number of rows. The layers of one micro-batch share a few dozen shapes. Both variables are read at the first product.
for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(name, "64")


def product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`rows @ matrix`, outside autograd."""
    if HAS_ONEDNN and len(rows) > MAX_SMALL_ROWS:
        return torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")
    return rows @ matrix


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (rows, weight), (gradient,) = ctx.saved_tensors, gradients
        return product(gradient, weight), gradient.T @ rows


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear` of a matrix. The result may be a transposed view.

    MKL repacks the right operand of every product. With few rows, that should be the rows and not the weights.
    """
    count = rows.shape[0]
    if count > MAX_SMALL_ROWS or not HAS_MKL or torch.is_grad_enabled():
        result = _Linear.apply(rows, weight)
    elif count > ROW_BLOCK // 2 and count % ROW_BLOCK:  # A ragged last block costs another pass over the weights.
        result = torch.mm(weight, F.pad(rows, (0, 0, 0, -count % ROW_BLOCK)).contiguous().T).T[:count]
    else:
        result = torch.mm(weight, rows.contiguous().T).T
    return result if bias is None else result.add_(bias)


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    result = linear(inputs.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return result.contiguous().view(*inputs.shape[:-1], -1)


def speed_up_small_products(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
