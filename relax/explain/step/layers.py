"""Watches every module of a model during a pass, for the first value or gradient that is not finite."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch


def _first_tensor(value: Any) -> torch.Tensor | None:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return next((each for each in values if torch.is_tensor(each) and each.is_floating_point()), None)


@dataclass
class Fault:
    layer: str
    is_origin: bool = False
    """What the layer was given was finite."""


@dataclass
class LayerTrace:
    """Of one sequence. Both lists are in the order in which they were computed."""

    length: int
    forward: list[Fault] = field(default_factory=list)
    backward: list[Fault] = field(default_factory=list)
    """The modules whose output gets a gradient that is not finite."""
    positions: list[int] = field(default_factory=list)
    """Where the values, or else the gradients, were first not finite. A tower or an expert has other rows."""
    gradient_norms: torch.Tensor | None = None
    """For each position, at the lowest module that the gradient reaches."""

    @property
    def first_forward(self) -> str | None:
        """Attention's own arithmetic shows first in the projection after it, which is not to blame."""
        return next((each.layer for each in (*(f for f in self.forward if f.is_origin), *self.forward)), None)

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor | None:
        tensor = tensor[0] if tensor.dim() == 3 else tensor
        return tensor if tensor.dim() == 2 and len(tensor) == self.length else None

    def _note(self, faults: list[Fault], fault: Fault, tensor: torch.Tensor) -> None:
        faults.append(fault)
        if not self.positions and (rows := self._rows(tensor)) is not None:
            self.positions = (~rows.isfinite()).any(1).nonzero()[:, 0].tolist()

    def _on_output(self, name: str, _: Any, arguments: Any, keywords: dict[str, Any], result: Any) -> None:
        if (output := _first_tensor(result)) is None:
            return
        with torch.no_grad():  # A recomputed layer must save the same tensors, and runs without this hook.
            if not output.isfinite().all():
                given = _first_tensor([*arguments, keywords.get("hidden_states"), keywords.get("inputs_embeds")])
                self._note(self.forward, Fault(name, given is None or bool(given.isfinite().all())), output)
        if output.requires_grad:
            output.register_hook(partial(self._on_gradient, name))

    def _on_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        if not gradient.isfinite().all():
            self._note(self.backward, Fault(name), gradient)
        if (rows := self._rows(gradient)) is not None:
            self.gradient_norms = rows.double().norm(dim=1).cpu()

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        """Wraps the forward pass. The backward pass may come after it."""
        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules():
                hook = partial(self._on_output, name.removesuffix(".base_layer"))
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield
