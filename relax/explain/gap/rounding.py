"""The size of a gap, and the size that rounding alone gives on the same tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from relax.backends.megatron.families import describe
from relax.backends.torch.routing import recording
from relax.explain.gap.reference import Reference
from relax.sample import Batch, Floats, Trajectory

MARGINS = {"float32": (10.0, 20.0), "float16": (4.0, 8.0), "bfloat16": (3.0, 6.0)}
"""How many times the expected mean and maximum a gap may be. Only those of bfloat16 are measured directly."""
SOFTMAX_ROUNDING = 2e-7
"""Log-probs are taken in float32, whatever the model computes in."""


class Gap(NamedTuple):
    mean: float
    max: float

    @classmethod
    def of(cls, differences: Sequence[Floats]) -> "Gap":
        sizes = np.nan_to_num(np.abs(np.concatenate(differences)), nan=np.inf, posinf=np.inf)
        return cls(float(sizes.mean(dtype=np.float64)), float(sizes.max()))

    def within(self, limit: "Gap") -> bool:
        return self.mean <= limit.mean and self.max <= limit.max

    def __str__(self) -> str:
        return f"{self.mean:.2g} on average and {self.max:.2g} at most"


def engine_minus(log_probs: Sequence[Floats], batch: Batch) -> list[Floats]:
    return [t.fields["rollout_log_probs"] - ours for t, ours in zip(batch, log_probs, strict=True)]


@dataclass
class Rounding:
    """Measured by scoring tokens in bfloat16 too. Another dtype's is that, times the ratio of their precisions."""

    dtype: str
    differences: list[Floats] = field(default_factory=list)
    with_same_experts: list[Floats] = field(default_factory=list)
    """The same, with each token sent to the experts that float32 chose. Only for experts that are not replayed."""
    rerouted: list[Floats] = field(default_factory=list)
    """For each token, whether rounding changed any of its experts."""
    width: int = 1

    def measure(self, reference: Reference, batch: Batch, log_probs: list[Floats]) -> None:
        half, family = reference.variant(dtype=torch.bfloat16), describe(reference.config)
        self.width = reference.model.get_input_embeddings().embedding_dim
        if self.dtype != "bfloat16":  # Rounded weights lose small updates, which is no part of the arithmetic.
            reference = half.variant()
            log_probs = reference.log_probs(batch)
        for t, exact in zip(batch, log_probs, strict=True):
            self.differences.append(half.log_probs([t])[0] - exact)
            if self.dtype != "float32" and family and family.experts and t.routed_experts is None:
                experts, rounded = _experts(reference, t), _experts(half, t)
                self.with_same_experts.append(half.log_probs([replace(t, routed_experts=experts)])[0] - exact)
                self.rerouted.append((experts != rounded).any((1, 2))[t.targets - 1])

    def _scaled(self, gap: Gap) -> Gap:
        ratio = torch.finfo(getattr(torch, self.dtype)).eps / torch.finfo(torch.bfloat16).eps
        if self.dtype == "float32":  # The narrower dtypes add up their products in float32, so only it loses in sums.
            ratio *= math.sqrt(self.width) / 3
        return Gap(gap.mean * ratio + SOFTMAX_ROUNDING, gap.max * ratio + 4 * SOFTMAX_ROUNDING)

    def _widened(self, gap: Gap) -> Gap:
        return Gap(*(margin * size for margin, size in zip(MARGINS[self.dtype], self._scaled(gap), strict=True)))

    @property
    def expected(self) -> Gap:
        return self._scaled(Gap.of(self.differences))

    @property
    def limit(self) -> Gap:
        return self._widened(Gap.of(self.differences))

    @property
    def sequence_limit(self) -> Gap:
        """For a single sequence, or for some of them. Uncertain tokens round more than sure ones."""
        return self._widened(Gap(max(Gap.of([each]).mean for each in self.differences), Gap.of(self.differences).max))


@torch.no_grad()
def _experts(reference: Reference, t: Trajectory) -> np.ndarray:
    with recording(reference.model) as layers:
        reference.logits(t, t.targets[-1:])
    return torch.stack(layers, 1).sort(-1).values.cpu().numpy()
