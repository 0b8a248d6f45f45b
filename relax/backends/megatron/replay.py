"""Routing replay: tokens go to the experts that the engine chose, weighted by the trainer's own router."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from relax.backends.megatron.architecture import Architecture
from relax.errors import RelaxError
from relax.sample import Batch, Ints, Trajectory


class Replay:
    """Holds the current micro-batch's experts, [tokens, layers with experts, top k], for a model's routers.

    Megatron's own `RouterReplay` has a queue, which needs each layer to be recomputed exactly once.
    """

    def __init__(self) -> None:
        self.experts: torch.Tensor | None = None

    def of_layer(self, layer: int) -> Callable[[], torch.Tensor | None]:
        return lambda: None if self.experts is None else self.experts[:, layer].long()

    def restore_on_backward(self, output: torch.Tensor) -> None:
        """A pipeline starts later micro-batches before this one's backward pass, which may recompute the routing."""
        experts = self.experts
        if output.requires_grad:
            output.register_hook(lambda _: setattr(self, "experts", experts))


def with_checked_routes(batch: Batch, model: Architecture) -> Batch:
    """Every rank checks the whole batch first. A bad route would otherwise stall them all in an all-to-all."""
    return [replace(t, routed_experts=_routes(t, index, model)) for index, t in enumerate(batch)]


def _routes(trajectory: Trajectory, index: int, model: Architecture) -> Ints:
    assert model.experts
    routes, count = trajectory.routed_experts, model.experts.count
    shape = len(trajectory.tokens) - 1, sum(model.has_experts), model.experts.top_k
    if routes is not None and routes.shape != shape and routes.shape[1:2] == (len(model.layers),):
        routes = routes[:, np.array(model.has_experts)]  # SGLang has rows for the dense layers too.
    if routes is None:
        fault = "has no record of the engine's experts"
    elif routes.shape != shape:
        fault = f"has routes of shape {routes.shape}, where its tokens, the layers and top k make {shape}"
    elif routes.min() < 0 or routes.max() >= count:
        fault = f"names an expert outside 0 to {count - 1}"
    elif (routes[..., 1:] == routes[..., :-1]).any():  # A row that the engine never filled is all zeros.
        fault = "sends a token to the same expert twice"
    else:
        return routes
    raise RelaxError(f"--use-rollout-routing-replay: trajectory {index} of the batch {fault}.")
