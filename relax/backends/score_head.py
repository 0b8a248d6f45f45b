"""The score head of critics and reward models, which are stored as transformers' sequence classifiers."""

import torch

SCORE = "score.weight"


def new_score_head(width: int, seed: int) -> torch.Tensor:
    """The weights are small, so that the first scores are near 0. Zeros would give the backbone no first gradient."""
    return torch.randn(1, width, generator=torch.Generator().manual_seed(seed)) * 0.1 / width**0.5
