"""Per-token estimators of the KL from the policy to the reference."""

from collections.abc import Callable

import torch


def _k3(difference: torch.Tensor) -> torch.Tensor:
    return torch.expm1(-difference) + difference


ESTIMATORS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "k1": lambda difference: difference,
    "k2": lambda difference: difference.square() / 2,
    "k3": _k3,
    "abs": torch.abs,
    "low_var_kl": lambda difference: _k3(difference.clamp(-20, 20)).clamp(-10, 10),
}
"""Each takes the policy's log-probs minus the reference's."""
