"""Draws tokens from logits."""

import torch

from relax.backends.protocols import Sampling

# Top-p looks at this many of the likeliest tokens first, and at more only if they hold too little.
FIRST_CANDIDATES = 256


def _invert(weights: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """For each row, the column in which its uniform draw falls. Columns of weight 0 are never chosen."""
    cumulative = weights.cumsum(-1)
    total = cumulative[:, -1:]
    points = (draws[:, None] * total).clamp(min=torch.finfo(total.dtype).tiny)
    return torch.searchsorted(cumulative, points).clamp(max=weights.shape[1] - 1)


def _nucleus(probs: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights and ids of the tokens that top-k and then top-p leave, without sorting the vocabulary."""
    vocabulary = probs.shape[1]
    if sampling.top_k > 0:
        weights, ids = probs.topk(min(sampling.top_k, vocabulary))
        weights = weights / weights.sum(-1, keepdim=True)
    else:
        weights, ids = probs.topk(min(FIRST_CANDIDATES, vocabulary))
        while weights.shape[1] < vocabulary and weights.sum(-1).min() < sampling.top_p:
            weights, ids = probs.topk(min(weights.shape[1] * 16, vocabulary))
    return weights * (weights.cumsum(-1) - weights < sampling.top_p), ids


def _sample_alike(logits: torch.Tensor, sampling: Sampling, uniform: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.float()
    log_probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = log_probs.argmax(-1, keepdim=True)
    elif sampling.top_k > 0 or sampling.top_p < 1:
        weights, ids = _nucleus(log_probs.exp(), sampling)
        tokens = ids.gather(-1, _invert(weights, uniform))
    else:
        tokens = _invert(log_probs.exp(), uniform)
    return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]


def sample(logits: torch.Tensor, options: torch.Tensor, draws: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A token and its log-prob for each row, from nothing but that row's logits, options and uniform draw.

    A row's options are its temperature, top-p and top-k.
    """
    alike: dict[Sampling, list[int]] = {}
    for index, (temperature, top_p, top_k) in enumerate(options.tolist()):
        alike.setdefault(Sampling(1, temperature, top_p, int(top_k)), []).append(index)
    if len(alike) == 1:
        return _sample_alike(logits, next(iter(alike)), draws)
    tokens, log_probs = torch.empty_like(draws, dtype=torch.int64), torch.empty_like(draws)
    for sampling, rows in alike.items():
        tokens[rows], log_probs[rows] = _sample_alike(logits[rows], sampling, draws[rows])
    return tokens, log_probs
