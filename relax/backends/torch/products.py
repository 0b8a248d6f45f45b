"""Faster matrix products for the few rows of a decoding pass on a CPU."""

from functools import partial

import torch
import torch.nn.functional as F

MOST_ROWS = 64
ROW_BLOCK = 8
HAS_MKL = torch.backends.mkl.is_available()


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear` of a matrix. The result may be a transposed view.

    MKL repacks the right operand of every product. With few rows, that should be the rows and not the weights.
    """
    count = rows.shape[0]
    if count > MOST_ROWS or not HAS_MKL or torch.is_grad_enabled():
        return F.linear(rows, weight, bias)
    if count > ROW_BLOCK // 2 and count % ROW_BLOCK:  # A ragged last block costs another pass over the weights.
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
