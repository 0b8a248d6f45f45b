"""What replacing each tensor would do to the log-probs, to first order.

One backward pass gives every tensor's effect along one direction in the space of a sequence's log-probs. So a few
passes stand in for one pass for each tensor.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from relax.explain.gap.reference import Reference
from relax.sample import Batch, Floats

DIRECTIONS = 9

Replacement: TypeAlias = Callable[[str], torch.Tensor]
"""What the engine may have held in place of a tensor."""


def _directions(gaps: Floats, random: np.random.Generator) -> np.ndarray:
    """The gap's own, and random ones at right angles to it, which are scaled to stand for all the others.

    So only the part of an effect that misses the gap is estimated, and an effect that fits has almost no noise.
    """
    basis = np.linalg.qr(np.column_stack([gaps, random.normal(size=(len(gaps), DIRECTIONS - 1))]))[0].T
    basis[1:] *= np.sqrt((len(gaps) - 1) / max(1, len(basis) - 1))
    return basis


def first_order_effects(
    reference: Reference, probe: Batch, replacement: Replacement, residual: list[Floats]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The residual, and the effect of each tensor that the replacement changes, along the same directions."""
    parameters, random = reference.parameters, np.random.default_rng(0)
    names = [name for name, parameter in parameters.items() if not torch.equal(parameter, replacement(name))]
    effects = {name: np.zeros(len(probe) * DIRECTIONS) for name in names}
    wanted, column = np.zeros(len(probe) * DIRECTIONS), 0

    def note(name: str, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        effects[name][column] = float(parameter.grad.flatten() @ (replacement(name) - parameter.data).flatten())
        parameter.grad = None

    with contextlib.ExitStack() as stack, torch.enable_grad():
        for name in names:
            stack.callback(parameters[name].requires_grad_, False)
            stack.enter_context(
                parameters[name].requires_grad_().register_post_accumulate_grad_hook(partial(note, name))
            )
        for t, gaps in zip(probe, residual, strict=True):
            log_probs = reference.log_prob_tensor(t)
            if log_probs.requires_grad and np.isfinite(gaps).all():
                for direction in _directions(gaps, random):
                    log_probs.backward(log_probs.new_tensor(direction), retain_graph=True)
                    wanted[column] = direction @ gaps
                    column += 1
    return wanted, effects
