"""How a router's logits become experts and their weights."""

import torch

from relax.backends.megatron.blocks import Experts


def _widened(logits: torch.Tensor) -> torch.Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def choose_experts(experts: Experts, logits: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    scores = logits if bias is None else _widened(logits).sigmoid() + bias
    if experts.groups > 1:
        grouped = scores.unflatten(1, (experts.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(experts.top_groups).indices
        left_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
        scores = grouped.masked_fill(left_out[..., None], -torch.inf).flatten(1)
    return scores.topk(experts.top_k).indices


def expert_weights(experts: Experts, logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    if experts.scoring == "sigmoid":
        weights = _widened(logits).gather(1, chosen).sigmoid()
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if experts.normalised else weights
    elif experts.normalised:
        weights = _widened(logits).gather(1, chosen).softmax(1)
    else:
        weights = _widened(logits).softmax(1).gather(1, chosen)
    return (weights * experts.scale).to(logits.dtype)
