"""One pass on a single sample, which finds the tokens, the term of the loss and the layer where its fault begins."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from relax.algorithms.interface import LossInputs
from relax.backends.packing import model_inputs
from relax.explain.step.layers import LayerTrace
from relax.explain.step.replay import Gradient, Replay, norm_of
from relax.sample import Batch, Trajectory

# The tokens that are blamed for a spike are the fewest that hold this share of the gradient's square.
SPIKE_SHARE = 0.9
# A loss is blamed for a spike if its own gradient is this many times that of the median sample.
LOSS_FACTOR = 4.0


@dataclass(frozen=True)
class Token:
    trajectory: Trajectory
    position: int
    values: dict[str, float]
    """What the loss read there. Empty for a token that carries no loss."""


@dataclass(frozen=True)
class Culprit:
    unit: Batch
    grad_norm: float
    origin: Literal["forward", "loss", "backward"]
    """Where the fault begins. `backward` is in the model's backward pass, after a loss that was sound."""
    term: str | None
    layer: str | None
    """The first that is not finite. If none is, the weight with most of the gradient."""
    tokens: list[Token]
    is_only_large: bool = False
    """Every value is finite, though the norm may have overflowed."""
    loss_factor: float | None = None
    """The loss's gradient with respect to the log-probs, as a multiple of the median sample's."""


def _leading(sizes: torch.Tensor) -> list[int]:
    squares, order = sizes.double().square().sort(descending=True)
    return order[: int((squares.cumsum(0) < SPIKE_SHARE * squares.sum()).sum()) + 1].tolist()


def _where(mask: torch.Tensor) -> list[int]:
    return mask.nonzero()[:, 0].tolist()


def _term_gradients(replay: Replay, inputs: LossInputs) -> dict[str, torch.Tensor]:
    """For each term of the loss, the size of its gradient at each target."""
    outputs = [each.detach().requires_grad_() for each in (inputs.log_probs, inputs.entropy)]
    sizes = {}
    for name, term in replay.objective.terms(replace(inputs, log_probs=outputs[0], entropy=outputs[1])).items():
        if term.requires_grad:
            share = (term * inputs.fields["weights"]).sum()
            by_log_prob, by_entropy = torch.autograd.grad(share, outputs, retain_graph=True, materialize_grads=True)
            sizes[name] = (by_log_prob.double().abs() + by_entropy.double().abs()).cpu()
    return sizes


class _Pass:
    """Each sequence runs through the model alone, so that a row of any layer is a position."""

    def __init__(self, replay: Replay, unit: Batch) -> None:
        self.unit, self.traces, scores = unit, [LayerTrace(len(tokens)) for tokens in model_inputs(unit)], []
        for t, trace in zip(unit, self.traces, strict=True):
            with trace.watching(replay.model):
                scores.append(replay.score([t], replay.objective.differentiates_entropy))
        self.inputs = inputs = LossInputs.of(unit, *(torch.cat(column) for column in zip(*scores, strict=True)))
        replay.loss(inputs).backward()
        self.gradient: Gradient = replay.finish_pass()
        self.terms = _term_gradients(replay, inputs)
        self._targets = [(index, position) for index, t in enumerate(unit) for position in t.targets.tolist()]
        self._columns = {place: column for column, place in enumerate(self._targets)}
        read = {"outputs" if replay.score.network.scores else "log_probs": inputs.log_probs} | inputs.fields
        self.values = {name: each.detach().cpu() for name, each in read.items()}

    def token(self, index: int, position: int) -> Token:
        column = self._columns.get((index, position))
        values = {} if column is None else {name: float(each[column]) for name, each in self.values.items()}
        return Token(self.unit[index], position, values)

    def targets(self, columns: list[int]) -> list[Token]:
        return [self.token(*self._targets[column]) for column in columns]


def _not_finite(done: _Pass, head: str, norm: float) -> Culprit | None:
    unit, outputs = done.unit, done.inputs.log_probs.detach()
    for index, trace in enumerate(done.traces):
        if layer := trace.first_forward:  # Attention spreads it to the later positions, so only the first counts.
            return Culprit(unit, norm, "forward", None, layer, [done.token(index, at) for at in trace.positions[:1]])
    if columns := _where(~outputs.isfinite()):
        return Culprit(unit, norm, "forward", None, head, done.targets(columns))
    for term, sizes in done.terms.items():
        if columns := _where(~sizes.isfinite()):
            # A loss over the whole sequence spreads it to every token, so a few with a bad input say more.
            given = [_where(~values.isfinite()) or columns for values in done.values.values()]
            return Culprit(unit, norm, "loss", term, head, done.targets(min(columns, *given, key=len)))
    weights = [name for name, each in done.gradient.items() if not each.isfinite().all()]
    for index, trace in enumerate(done.traces):
        if trace.backward:
            tokens = [done.token(index, position) for position in trace.positions]
            return Culprit(unit, norm, "backward", None, trace.backward[0].layer, tokens)
    return Culprit(unit, norm, "backward", None, weights[-1], []) if weights else None


def _large(done: _Pass, typical: float | None, norm: float) -> Culprit:
    sizes = {name: float(torch.linalg.vector_norm(each, dtype=torch.float64)) for name, each in done.gradient.items()}
    layer, term = max(sizes, key=sizes.__getitem__), max(done.terms, key=lambda name: float(done.terms[name].norm()))
    factor = float(done.terms[term].norm()) / typical if typical else None
    culprit = Culprit(done.unit, norm, "loss", term, layer, done.targets(_leading(done.terms[term])), True, factor)
    norms = [trace.gradient_norms for trace in done.traces if trace.gradient_norms is not None]
    if factor is None or factor >= LOSS_FACTOR or len(norms) < len(done.traces):
        return culprit
    places = [(index, position) for index, each in enumerate(norms) for position in range(len(each))]
    return replace(culprit, origin="backward", tokens=[done.token(*places[at]) for at in _leading(torch.cat(norms))])


def examine(replay: Replay, unit: Batch) -> Culprit:
    done, network = _Pass(replay, unit), replay.score.network
    norm, head = norm_of(done.gradient), "score" if network.scores else "lm_head"
    found = None if math.isfinite(norm) else _not_finite(done, head, norm)
    return found or _large(done, replay.typical_loss_gradient(), norm)


def inputs_not_finite(batch: Batch) -> dict[str, Batch]:
    """For each of the loss's inputs, where it was not finite before the update. A fault spreads, so fewest first."""
    found: dict[str, Batch] = {}
    for t in batch:
        for name, values in ({"reward": t.reward} | t.fields).items():
            if not np.isfinite(values).all():
                found.setdefault(name, []).append(t)
    return dict(sorted(found.items(), key=lambda item: len(item[1])))
