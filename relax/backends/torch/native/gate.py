"""silu(gate) * up and its gradient, through gate.c where that can be used."""

import ctypes

import torch
import torch.nn.functional as F

from relax.backends.torch.native.library import address, kernels_for


def gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if not (library := kernels_for(gate.shape[1])):
        return F.silu(gate).mul_(up)
    tensors = gate.contiguous(), up.contiguous(), gate.new_empty(gate.shape)
    library.gate_forward(*map(address, tensors), ctypes.c_int64(gate.numel()), torch.get_num_threads())
    return tensors[2]


def gated_backward(gate: torch.Tensor, up: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Overwrites `gradient`. Returns the recomputed output, and the gradients of `gate` and `up`."""
    if not (library := kernels_for(gate.shape[1])):
        activated = F.silu(gate)
        output, grad_up = activated * up, activated.mul_(gradient)
        return output, torch.ops.aten.silu_backward(gradient.mul_(up), gate), grad_up
    tensors = gate.contiguous(), up.contiguous(), gradient, torch.empty_like(gradient), torch.empty_like(gradient)
    library.gate_backward(*map(address, tensors), ctypes.c_int64(gate.numel()), torch.get_num_threads())
    return tensors[2:]
