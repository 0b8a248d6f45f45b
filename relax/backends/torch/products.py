"""Faster matrix products for the few rows of a decoding pass on a CPU."""

from functools import partial

import torch
import torch.nn.functional as F

MOST_ROWS = 64
ROW_BLOCK = 8


def _linear(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, layer.in_features)
    count = len(rows)
    if count > MOST_ROWS:
        return F.linear(inputs, layer.weight, layer.bias)
    if count > ROW_BLOCK // 2 and count % ROW_BLOCK:  # A ragged last block costs another pass over the weights.
        rows = F.pad(rows, (0, 0, 0, -count % ROW_BLOCK))
    result = torch.mm(layer.weight, rows.T).T[:count].contiguous().view(*inputs.shape[:-1], -1)
    return result if layer.bias is None else result.add_(layer.bias)


def speed_up_small_products(model: torch.nn.Module) -> None:
    """MKL repacks the right operand of every product. With few rows, that should be the rows and not the weights."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
