"""Scores responses with a trained reward model."""

import torch

from relax.backends.devices import check_dtype
from relax.backends.packing import CPU_PASS_TOKENS
from relax.backends.torch.loading import load_model
from relax.backends.torch.micro_batches import plan_micro_batches
from relax.backends.torch.network import Network
from relax.backends.torch.scoring import LogProbModel
from relax.config.settings import Settings
from relax.sample import Batch


class ScoreHeadModel:
    def __init__(self, settings: Settings, num_gpus: int) -> None:
        settings, device = settings.for_score_head(settings.reward_model or ""), "cuda" if num_gpus else "cpu"
        check_dtype(settings, device)
        model = load_model(settings.hf_checkpoint, settings, getattr(torch, settings.dtype_on(device))).to(device)
        network = Network(model, settings.replace(kernels="auto"), "reward model", model.device)
        network.kernels.arrange_weights()
        self._model = LogProbModel(network, 1.0)
        self._budget = settings.pass_tokens if num_gpus else CPU_PASS_TOKENS

    @torch.no_grad()
    def scores(self, batch: Batch) -> list[float]:
        """Each trajectory has one target."""
        found: dict[int, float] = {}
        for indices in plan_micro_batches(batch, self._budget, None, packed=self._model.network.fast):
            found.update(zip(indices, self._model([batch[index] for index in indices])[0].tolist(), strict=True))
        return [found[index] for index in range(len(batch))]
