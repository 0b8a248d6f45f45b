"""The interface between a trainer and a loss."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from relax.sample import Batch


@dataclass(frozen=True)
class LossInputs:
    """Per-token values for all targets of a micro-batch, concatenated, in fp32 and at the sampling temperature."""

    log_probs: torch.Tensor
    """For a model with a score head, these are its scores, each taken at the token before the target."""
    entropy: torch.Tensor
    lengths: list[int]
    """How many targets each trajectory has. The sequences of one side of a pair count as one."""
    fields: dict[str, torch.Tensor]
    bound: tuple[bool, ...] = ()

    @classmethod
    def of(cls, batch: Batch, log_probs: torch.Tensor, entropy: torch.Tensor) -> "LossInputs":
        fields = {
            name: torch.from_numpy(np.concatenate([t.fields[name] for t in batch])).to(log_probs.device)
            for name in batch[0].fields
        }
        lengths: list[int] = []
        bound = []
        for before, t in zip([None, *batch], batch, strict=False):
            if t.is_example and t.bound and before and t.sample is not None and t.sample == before.sample:
                lengths[-1] += len(t.targets)
            else:
                lengths.append(len(t.targets))
                bound.append(t.bound)
        return cls(log_probs, entropy, lengths, fields, tuple(bound))


class Loss(Protocol):
    """Returns a micro-batch's share of the loss of the whole update.

    The normaliser is already in the trajectories' fields. A trainer only adds shares up, over micro-batches and
    over ranks, and never averages them, so the gradient does not depend on how the batch is split.
    """

    @property
    def differentiates_entropy(self) -> bool:
        """If false, the trainer may detach the entropy."""
        ...

    def __call__(self, inputs: LossInputs) -> torch.Tensor: ...
