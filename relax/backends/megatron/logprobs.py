"""Log-probs and entropy over a vocabulary that is split across the tensor-parallel ranks.

The logits are computed a few rows at a time and recomputed in the backward pass, so they are never all in memory. The
ranks exchange three numbers per token.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from relax.backends.megatron.layout import LOGITS_AT_ONCE


def log_probs_and_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    *,
    vocabulary: int,
    temperature: float,
    group: dist.ProcessGroup,
    differentiate_entropy: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`weight` is this rank's rows of the output layer, which may run past the end of the vocabulary.

    The gradient of `hidden` is this rank's part alone: the caller adds up the parts.
    """
    first = group.rank() * len(weight)
    real_rows = min(len(weight), vocabulary - first)
    return _Head.apply(hidden, weight, labels - first, real_rows, temperature, group, differentiate_entropy)


def _logits(hidden: torch.Tensor, weight: torch.Tensor, temperature: float) -> Iterator[tuple[slice, torch.Tensor]]:
    step = max(1, LOGITS_AT_ONCE // len(weight))
    for start in range(0, len(hidden), step):
        rows = slice(start, start + step)
        yield rows, (hidden[rows] @ weight.T).float().div_(temperature)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        real_rows: int,
        temperature: float,
        group: dist.ProcessGroup,
        differentiate_entropy: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        is_here = (labels >= 0) & (labels < real_rows)
        columns = labels.clamp(0, real_rows - 1)[:, None]
        local_stats = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for rows, logits in _logits(hidden, weight[:real_rows], temperature):
            local_stats[0, rows] = logits.gather(1, columns[rows])[:, 0].where(is_here[rows], 0)
            peak = logits.amax(1, keepdim=True)
            weights = logits.sub_(peak).exp()
            total = weights.sum(1)
            local_stats[1, rows] = peak[:, 0] + total.log()
            local_stats[2, rows] = peak[:, 0] + weights.mul_(logits).sum(1) / total

        all_stats = [torch.empty_like(local_stats) for _ in range(group.size())]
        dist.all_gather(all_stats, local_stats, group)
        chosen, log_totals, mean_logits = torch.stack(all_stats, 1)
        log_total = log_totals.logsumexp(0)
        mean_logit = (log_totals.softmax(0) * mean_logits).sum(0)
        entropy = log_total - mean_logit

        ctx.save_for_backward(hidden, weight, columns, is_here, log_total, mean_logit)
        ctx.constants = real_rows, temperature, differentiate_entropy
        if not differentiate_entropy:
            ctx.mark_non_differentiable(entropy)
        return chosen.sum(0) - log_total, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, columns, is_here, log_total, mean_logit = ctx.saved_tensors
        real_rows, temperature, differentiate_entropy = ctx.constants
        grad_log_prob, grad_entropy = (gradient[:, None] / temperature for gradient in gradients)
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows, logits in _logits(hidden, weight[:real_rows], temperature):
            factor = -grad_log_prob[rows]
            if differentiate_entropy:
                factor = (mean_logit[rows, None] - logits).mul_(grad_entropy[rows]).add_(factor)
            grad_logits = logits.sub_(log_total[rows, None]).exp_().mul_(factor)
            grad_logits = grad_logits.scatter_add_(1, columns[rows], grad_log_prob[rows] * is_here[rows, None]).to(
                weight
            )
            grad_hidden[rows] = grad_logits @ weight[:real_rows]
            grad_weight[:real_rows] += grad_logits.T @ hidden[rows]
        return grad_hidden, grad_weight.to(weight.dtype), None, None, None, None, None
