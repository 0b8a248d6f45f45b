"""Scores recorded tokens with transformers, in float32. For text it shares no code with the engines or the trainers."""

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers.initialization import no_init_weights

from relax.backends.media.placement import MediaTable
from relax.backends.models import has_towers
from relax.backends.packing import Pack
from relax.backends.skeleton import auto_class
from relax.backends.torch.kernels import MediaPass
from relax.backends.torch.network import Network
from relax.backends.torch.routing import replaying
from relax.config.settings import Settings
from relax.sample import Batch, Floats, Ints, Trajectory

TARGETS_AT_ONCE = 1024


class Reference:
    def __init__(self, model: Any, settings: Settings, device: str) -> None:
        self.model, self.settings, self.device = model.eval().to(device), settings, device
        self.config = copy.deepcopy(model.config)
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.data, requires_grad=False)  # A tied head can go stale by itself.
        self.parameters: dict[str, torch.nn.Parameter] = dict(model.named_parameters())

    def variant(self, config: Any = None, dtype: torch.dtype = torch.float32) -> "Reference":
        """The same weights under another config, or in another dtype. In float32 they are shared."""
        config, trusted = copy.deepcopy(config or self.config), self.settings.trust_remote_code
        with no_init_weights():
            model = auto_class(config, scores=False).from_config(config, dtype=dtype, trust_remote_code=trusted)
        weights = {name: parameter.data.to(dtype) for name, parameter in self.parameters.items()}
        model.load_state_dict(self.model.state_dict() | weights, assign=True)
        return Reference(model.requires_grad_(False), self.settings, self.device)

    def logits(self, t: Trajectory, targets: Ints) -> torch.Tensor:
        """Those that predict the targets. Experts that the engine recorded are used, as in the trainer."""
        length = int(targets[-1])
        routing: AbstractContextManager[None] = nullcontext()
        if t.routed_experts is not None:
            routing = replaying(self.model, t.routed_experts[:length])
        with routing:
            if has_towers(self.config):
                return self._with_media(t, length, targets - 1).float()
            tokens, wanted = (torch.tensor(x, dtype=torch.int64, device=self.device) for x in (t.tokens, targets - 1))
            logits = self.model(input_ids=tokens[None, :length], use_cache=False, logits_to_keep=wanted).logits[0]
        return (logits if len(logits) == len(wanted) else logits[wanted]).float()  # Not every model can leave any out.

    @cached_property
    def _network(self) -> Network:
        return Network(self.model, self.settings.replace(kernels="torch"), "reference", self.model.device, hooked=True)

    def _with_media(self, t: Trajectory, length: int, wanted: Ints) -> torch.Tensor:
        network, media = self._network, None
        table = MediaTable(network.processor)
        [marked], positions = table.mark_batch([t])
        pack = Pack.of([marked.tokens[:length]])
        if positions:
            inputs = table.inputs(pack.tokens)
            media = MediaPass(pack.gather(positions), inputs, network.encode(inputs.items))
        return network.head(network.hidden(pack, wanted, media=media))

    def log_prob_tensor(self, t: Trajectory, temperature: float | None = None) -> torch.Tensor:
        parts = []
        for targets in np.split(t.targets, range(TARGETS_AT_ONCE, len(t.targets), TARGETS_AT_ONCE)):
            logits = self.logits(t, targets) / (temperature or self.settings.rollout_temperature)
            parts.append(chosen(logits.log_softmax(-1), t.tokens[targets]))
        return torch.cat(parts)

    @torch.no_grad()
    def log_probs(self, batch: Batch, temperature: float | None = None) -> list[Floats]:
        return [self.log_prob_tensor(t, temperature).cpu().numpy() for t in batch]


def chosen(values: torch.Tensor, tokens: Ints) -> torch.Tensor:
    """From each row, the value of its token."""
    return values.gather(1, torch.tensor(tokens, dtype=torch.int64, device=values.device)[:, None])[:, 0]
