"""Operations with a hand-written backward, which pass over memory less often than autograd's and keep less of it."""

from typing import Any

import torch

from relax.backends.torch.native.gate import gated, gated_backward
from relax.backends.torch.native.products import linear, product

# This many rows of logits stay in a core's cache between the softmax and the entropy.
CACHED_ROWS = 8

Gradients = tuple[torch.Tensor | None, ...]


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Gradients:
        (x, weight, scale), (gradient,) = ctx.saved_tensors, gradients
        unit = x * scale
        scaled = gradient * unit
        along = (scaled @ weight)[..., None]
        grad_x = (gradient * weight).addcmul_(unit, along, value=-1 / x.shape[-1]).mul_(scale)
        return grad_x, scaled.flatten(0, -2).sum(0), None


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
    result = x * cos
    (first, second), (low, high) = result.chunk(2, -1), x.chunk(2, -1)
    first.addcmul_(high, sin, value=-direction)
    second.addcmul_(low, sin, value=direction)
    return result


class Rotate(torch.autograd.Function):
    """Rotary position encoding. `cos` is as wide as a head, and `sin` half as wide."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        return _rotated(gradients[0], cos, sin, -1), None, None


class GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        """The weights are those of the gate, up and down projections."""
        gate, up = linear(x, weights[0]), linear(x, weights[1])
        ctx.save_for_backward(x, gate, up, *weights)
        return linear(gated(gate, up), weights[2])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Gradients:
        (x, gate, up, gate_weight, up_weight, down_weight), (gradient,) = ctx.saved_tensors, gradients
        inner, grad_gate, grad_up = gated_backward(gate, up, product(gradient, down_weight))
        grad_x = product(grad_gate, gate_weight).add_(product(grad_up, up_weight))
        return grad_x, grad_gate.T @ x, grad_up.T @ x, gradient.T @ inner


class LogProbs(torch.autograd.Function):
    """The log-prob of `tokens[i]` after `states[rows[i]]`, and each state's entropy, which has no gradient.

    The logits become probabilities in place. The backward pass scales each product's smaller operand, and not them.
    """

    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, weight: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        values = product(states, weight.T)
        chosen, log_totals, entropy = values[rows, tokens], [], []
        for block in values.split(CACHED_ROWS):
            peak = block.amax(1, keepdim=True)
            shifted = block - peak
            total = torch.exp(shifted, out=block).sum(1, keepdim=True)
            entropy.append(total.log()[:, 0] - shifted.mul_(block.div_(total)).sum(1))
            log_totals.append(torch.cat([peak, total.log()], 1))
        ctx.save_for_backward(states, weight, rows, tokens, values)
        ctx.mark_non_differentiable(entropies := torch.cat(entropy))
        peaks, logs = torch.cat(log_totals)[rows].T
        return chosen - peaks - logs, entropies

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Gradients:
        (states, weight, rows, tokens, probabilities), gradient = ctx.saved_tensors, gradients[0][:, None]
        grad_total = -gradient.new_zeros(len(states), 1).index_add_(0, rows, gradient)
        grad_states = product(probabilities, weight).mul_(grad_total).index_add_(0, rows, weight[tokens] * gradient)
        grad_weight = (probabilities.T @ (states * grad_total)).index_add_(0, tokens, states[rows] * gradient)
        return grad_states, grad_weight, None, None
