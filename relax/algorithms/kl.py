"""Per-token estimators of the KL from the policy to the reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def _k3(difference: Tensor) -> Tensor:
    """exp(-d) - 1 + d, where d is the difference of the log-probs."""
    return (-difference).expm1() + difference


ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda difference: difference,
    "k2": lambda difference: difference.square() / 2,
    "k3": _k3,
    "abs": lambda difference: difference.abs(),
    "low_var_kl": lambda difference: _k3(difference.clamp(-20, 20)).clamp(-10, 10),
}
"""Each takes the policy's log-probs minus the reference's."""
