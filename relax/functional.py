"""Small functions on padded tensors, for losses of your own. All are public.

A mask has the shape of its values, and is true or 1 where a value counts. Other values may be anything, even NaN.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

__all__ = [
    "log_probs_from_logits",
    "masked_mean",
    "masked_sum",
    "masked_var",
    "masked_whiten",
    "prefix_metrics",
    "truncate_at_stop_token",
]

T = TypeVar("T")


def masked_sum(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    return values.where(mask.bool(), 0).sum(dim)


def masked_mean(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    """The mean of the unmasked values, or 0 if there are none."""
    return masked_sum(values, mask, dim) / mask.bool().sum(dim).clamp(min=1)


def masked_var(values: Tensor, mask: Tensor, unbiased: bool = True) -> Tensor:
    count = int(mask.bool().sum())
    if count <= unbiased:
        raise ValueError(f"a variance needs at least {unbiased + 1} unmasked values, and there are {count}")
    return (values[mask.bool()] - masked_mean(values, mask)).square().sum() / (count - unbiased)


def masked_whiten(values: Tensor, mask: Tensor, shift_mean: bool = True) -> Tensor:
    """Scales to unit variance, and shifts to zero mean unless `shift_mean` is false."""
    mean = masked_mean(values, mask)
    whitened = (values - mean) * (masked_var(values, mask) + 1e-8).rsqrt()
    return whitened if shift_mean else whitened + mean


def prefix_metrics(metrics: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def truncate_at_stop_token(tokens: Tensor, stop_tokens: Iterable[int], fill: int = 0) -> tuple[Tensor, Tensor]:
    """The tokens with `fill` after each row's first stop token, and the mask of those kept, which includes it."""
    stops = torch.isin(tokens, torch.tensor(list(stop_tokens), dtype=tokens.dtype, device=tokens.device))
    kept = stops.cumsum(-1) - stops.long() == 0
    return tokens.where(kept, fill), kept


def log_probs_from_logits(logits: Tensor, tokens: Tensor, temperature: float = 1.0, chunk_size: int = 1024) -> Tensor:
    """The log-prob of `tokens[...]` under `logits[..., :]`, in fp32, taking `chunk_size` positions at a time."""
    chunks = zip(logits.flatten(0, -2).split(chunk_size), tokens.flatten().split(chunk_size), strict=True)
    picked = [(rows.float() / temperature).log_softmax(-1).gather(1, ids[:, None]) for rows, ids in chunks]
    return torch.cat(picked).view(tokens.shape)
