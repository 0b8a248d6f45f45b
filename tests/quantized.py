"""Rewrites a tiny model as the published FP8 and MXFP4 checkpoints are laid out."""

import shutil

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.families import add_tensors, stored

BLOCK = (16, 20)  # As in DeepSeek-V3, the last block of some matrices is partial.


def _fp8(name, tensor):
    scales = torch.rand(-(-tensor.shape[0] // BLOCK[0]), -(-tensor.shape[1] // BLOCK[1])) / 100 + 0.005
    spread = torch.kron(scales, torch.ones(BLOCK))[: tensor.shape[0], : tensor.shape[1]]
    weight = (tensor / spread).to(torch.float8_e4m3fn)
    return {name: weight, name + "_scale_inv": scales}, weight.float() * spread


def _mxfp4(name, tensor):
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {name: None, name + "_blocks": blocks, name + "_scales": scales}, plain


def save_quantized(source, folder):
    """Returns two model folders: the quantized one, and one with the weights that it stands for."""
    torch.manual_seed(0)
    tensors, changes, plain = stored(source), {}, {}
    is_mxfp4 = any(name.endswith("gate_up_proj") for name in tensors)
    for name, tensor in tensors.items():
        if name.endswith("_proj") if is_mxfp4 else "_proj" in name and tensor.dim() == 2:
            change, plain[name] = (_mxfp4 if is_mxfp4 else _fp8)(name, tensor)
            changes |= change
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]} if is_mxfp4 else fp8
    add_tensors(shutil.copytree(source, folder / "quantized"), changes, quantization_config=stated)
    add_tensors(shutil.copytree(source, folder / "plain"), plain)
    return str(folder / "quantized"), str(folder / "plain")
