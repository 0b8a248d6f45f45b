"""Log-probs and entropy of a micro-batch's targets, with gradients."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from relax.backends.media.placement import MediaTable
from relax.backends.packing import Pack, model_inputs
from relax.backends.rank_time import count_tokens
from relax.backends.torch.kernels import MediaPass, Scores, pick
from relax.backends.torch.network import Network
from relax.backends.torch.routing import replaying
from relax.sample import Batch, Ints


class LogProbModel:
    def __init__(self, network: Network, temperature: float, *, replay_routing: bool = False) -> None:
        self.network, self._temperature, self._replay_routing = network, temperature, replay_routing

    def __call__(self, batch: Batch, entropy_gradient: bool = False) -> Scores:
        """One log-prob and one entropy for each target of each trajectory, end to end."""
        table = MediaTable(self.network.processor)
        batch, positions = table.mark_batch(batch)
        if self.network.fast:
            return self._packed(batch, table, positions, entropy_gradient)
        return self._padded(batch, entropy_gradient)

    def _padded(self, batch: Batch, entropy_gradient: bool) -> Scores:
        """Uses the model's own forward. No target attends to the padding."""
        distinct: dict[bytes, tuple[int, Ints]] = {}
        rows = [distinct.setdefault(x.tobytes(), (len(distinct), x))[0] for x in model_inputs(batch)]
        width = max(len(x) for _, x in distinct.values())
        skipped = min(int(t.targets[0]) for t in batch) - 1
        padded = [np.pad(x, (0, width - len(x))) for _, x in distinct.values()]
        count_tokens(len(padded) * width)
        outputs = self.network.outputs(padded, width - skipped).flatten(0, 1)
        places = np.concatenate(
            [row * (width - skipped) + t.targets - 1 - skipped for row, t in zip(rows, batch, strict=True)]
        )
        if self.network.scores:
            return _as_scores(outputs.index_select(0, self.network.tensor(places)))
        tokens = np.concatenate([t.tokens[t.targets] for t in batch])
        needed, of_target = map(self.network.tensor, np.unique(places, return_inverse=True))
        logits = outputs.index_select(0, needed)
        return pick(logits, of_target, self.network.tensor(tokens), self._temperature, entropy_gradient)

    def _packed(self, batch: Batch, table: MediaTable, positions: list[Ints] | None, entropy_gradient: bool) -> Scores:
        network, pack, media = self.network, Pack.of(model_inputs(batch)), None
        count_tokens(len(pack.tokens))
        if positions:
            inputs = table.inputs(pack.tokens)
            media = MediaPass(pack.gather(positions), inputs, network.encode(inputs.items))
        routing: AbstractContextManager[None] = nullcontext()
        experts = [trajectory.routed_experts for trajectory in batch if trajectory.routed_experts is not None]
        if self._replay_routing and len(experts) == len(batch):
            routing = replaying(network.model, pack.gather(experts))
        before_targets = np.concatenate([path[t.targets - 1] for t, path in zip(batch, pack.paths, strict=True)])
        wanted, places = np.unique(before_targets, return_inverse=True)
        with routing:
            hidden = network.hidden(pack, wanted, media=media)
        if network.scores:
            return _as_scores(network.head(hidden).index_select(0, network.tensor(places)))
        tokens = np.concatenate([t.tokens[t.targets] for t in batch])
        return network.kernels.log_probs(hidden, places, tokens, self._temperature, entropy_gradient)


def _as_scores(outputs: torch.Tensor) -> Scores:
    return outputs[:, 0].float(), outputs.new_zeros(len(outputs), dtype=torch.float32)
