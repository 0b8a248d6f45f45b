"""Log-probs and entropy of a micro-batch's targets, with gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from relax.backends.packing import Pack, model_inputs
from relax.backends.torch.fused import LogProbs
from relax.backends.torch.network import Network
from relax.backends.torch.routing import replaying
from relax.sample import Batch, Ints

# Logits held at once: 256 MB in fp32. All chunks but the last are computed again in the backward pass.
CHUNK_LOGITS = 1 << 26

Scores = tuple[torch.Tensor, torch.Tensor]


class LogProbModel:
    def __init__(self, network: Network, temperature: float, *, replay_routing: bool = False) -> None:
        self.network, self._temperature, self._replay_routing = network, temperature, replay_routing

    def __call__(self, batch: Batch, entropy_gradient: bool = False) -> Scores:
        """One log-prob and one entropy for each target of each trajectory, end to end."""
        if self.network.fast:
            return self._packed(batch, entropy_gradient)
        return self._padded(batch, entropy_gradient)

    def _padded(self, batch: Batch, entropy_gradient: bool) -> Scores:
        """Uses the model's own forward, on trajectories with the same images. No target attends to the padding."""
        distinct: dict[bytes, tuple[int, Ints]] = {}
        rows = [distinct.setdefault(x.tobytes(), (len(distinct), x))[0] for x in model_inputs(batch)]
        width = max(len(x) for _, x in distinct.values())
        skipped = min(int(t.targets[0]) for t in batch) - 1
        padded = [np.pad(x, (0, width - len(x))) for _, x in distinct.values()]
        outputs = self.network.outputs(padded, batch[0].images, width - skipped).flatten(0, 1)
        places = np.concatenate(
            [row * (width - skipped) + t.targets - 1 - skipped for row, t in zip(rows, batch, strict=True)]
        )
        if self.network.scores:
            return _as_scores(outputs.index_select(0, self.network.tensor(places)))
        tokens = np.concatenate([t.tokens[t.targets] for t in batch])
        return self._pick(lambda x: x, outputs, places, tokens, entropy_gradient)

    def _packed(self, batch: Batch, entropy_gradient: bool) -> Scores:
        network, pack = self.network, Pack.of(model_inputs(batch))
        routing: AbstractContextManager[None] = nullcontext()
        experts = [trajectory.routed_experts for trajectory in batch if trajectory.routed_experts is not None]
        if self._replay_routing and len(experts) == len(batch):
            routing = replaying(network.model, pack.gather(experts))
        before_targets = np.concatenate([path[t.targets - 1] for t, path in zip(batch, pack.paths, strict=True)])
        wanted, places = np.unique(before_targets, return_inverse=True)
        with routing:
            hidden = network.hidden_of_pack(pack, wanted)
        if network.scores:
            return _as_scores(network.head(hidden).index_select(0, network.tensor(places)))

        tokens = np.concatenate([t.tokens[t.targets] for t in batch])
        order = np.argsort(places, kind="stable")
        size = max(1, CHUNK_LOGITS // network.model.config.get_text_config().vocab_size)
        parts = []
        for start in range(0, len(order), size):
            chunk = order[start : start + size]
            arguments = (network.head, hidden, places[chunk], tokens[chunk], entropy_gradient)
            again = torch.is_grad_enabled() and start + size < len(order)
            parts.append(checkpoint(self._pick, *arguments, use_reentrant=False) if again else self._pick(*arguments))
        log_probs, entropy = (torch.cat(column) for column in zip(*parts, strict=True))
        unsort = network.tensor(np.argsort(order))
        return log_probs.index_select(0, unsort), entropy.index_select(0, unsort)

    def _pick(
        self,
        head: Callable[[torch.Tensor], torch.Tensor],
        states: torch.Tensor,
        places: Ints,
        tokens: Ints,
        entropy_gradient: bool,
    ) -> Scores:
        """Targets that follow one shared token need only one projection to the vocabulary."""
        distinct, rows = map(self.network.tensor, np.unique(places, return_inverse=True))
        states = states.index_select(0, distinct)
        if head is self.network.head and self.network.fused and not entropy_gradient:
            weight = self.network.model.lm_head.weight
            picked, entropy = LogProbs.apply(states / self._temperature, weight, rows, self.network.tensor(tokens))
            return picked, entropy.index_select(0, rows)
        logits = head(states).float()
        log_probs = (logits if self._temperature == 1 else logits / self._temperature).log_softmax(-1)
        source = log_probs if entropy_gradient else log_probs.detach()
        entropy = -torch.linalg.vecdot(source.exp(), source)
        picked = log_probs.flatten().index_select(0, rows * log_probs.shape[1] + self.network.tensor(tokens))
        return picked, entropy.index_select(0, rows)


def _as_scores(outputs: torch.Tensor) -> Scores:
    return outputs[:, 0].float(), outputs.new_zeros(len(outputs), dtype=torch.float32)
