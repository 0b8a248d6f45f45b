"""The quantized formats that are read, as plain weights: FP8 with a scale for each block, and MXFP4."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

FP8_SCALES, MXFP4_BLOCKS, MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"
"""What a checkpoint adds to a tensor's name."""
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def unreadable_quantization(config: Any) -> str | None:
    stated = getattr(config, "quantization_config", None) or {}
    method = stated.get("quant_method")
    if not stated or method == "mxfp4" or (method == "fp8" and stated.get("weight_block_size")):
        return None
    return f"a quantization_config of {method}" + " without a weight_block_size" * (method == "fp8")


def is_dequantized(config: Any) -> bool:
    """Whether its checkpoint is quantized, in a format that is read as plain weights."""
    return bool(getattr(config, "quantization_config", None)) and not unreadable_quantization(config)


def without_quantization(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def from_fp8(weight: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """The last block of a dimension may be partial."""
    spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return weight.float().mul_(spread[..., : weight.shape[-2], : weight.shape[-1]])


def from_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """A byte holds two values, the first in its low half. The plain tensor is the transpose of the stored one."""
    import torch

    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
    values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()]
    return torch.ldexp(values, scales[..., None].int() - 127).flatten(-2).mT
