"""Replaces the choice that Megatron's router makes, which ranks groups otherwise than the published models do."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from relax.backends.megatron.blocks import Experts
from relax.backends.routers import choose_experts, expert_weights

Forced = Callable[[], torch.Tensor | None]
"""Gives the experts that the current tokens must go to, if the engine's are replayed."""


def install_routing(router: Any, experts: Experts, forced: Forced) -> None:
    bias = torch.empty(experts.count, dtype=torch.float32) if experts.scoring == "sigmoid" else None
    router.register_buffer("e_score_correction_bias", bias)
    router.routing = functools.partial(_route, router, experts, forced)


def _route(
    router: Any, experts: Experts, forced: Forced, logits: torch.Tensor, *_: Any, **__: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's weight for every expert, and whether it goes there."""
    logits = logits.view(-1, experts.count)
    if (chosen := forced()) is None:
        chosen = choose_experts(experts, logits.detach(), router.e_score_correction_bias)
    weights = torch.zeros_like(logits).scatter(1, chosen, expert_weights(experts, logits, chosen))
    return weights, torch.zeros_like(logits, dtype=torch.bool).scatter(1, chosen, True)
