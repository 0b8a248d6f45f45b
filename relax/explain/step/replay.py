"""Computes an update's gradient again, in this process, on any part of its batch.

The stored batch has the advantages, the reference's log-probs and the critic's values in it, so only the model that
was being updated is loaded. It runs on transformers' own layers, whichever trainer and kernels the run had.
"""

import math
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError

from relax.algorithms.interface import LossInputs
from relax.algorithms.objective import Objective
from relax.backends.media.placement import MediaTable
from relax.backends.media.towers import prepare_for_training
from relax.backends.models import has_towers
from relax.backends.packing import CPU_PASS_TOKENS
from relax.backends.skeleton import blocks
from relax.backends.torch.activations import recompute_layers
from relax.backends.torch.loading import load_model
from relax.backends.torch.lora import Adapter
from relax.backends.torch.micro_batches import plan_micro_batches
from relax.backends.torch.network import Network
from relax.backends.torch.scoring import LogProbModel
from relax.config.settings import Settings
from relax.errors import RelaxError, UsageError
from relax.importing import users_frames
from relax.sample import Batch

Gradient: TypeAlias = dict[str, torch.Tensor]


def norm_of(gradient: Gradient) -> float:
    """Squares are taken in fp32, as the trainers take them, so the same gradients overflow."""
    return math.sqrt(sum(float(each.float().square().sum()) for each in gradient.values()))


class Replay:
    def __init__(self, settings: Settings, adapter: Path | None, kl_scale: float, device: torch.device) -> None:
        """It loads `settings.hf_checkpoint`, in `settings.dtype`."""
        self._settings, self.device, self.objective = settings, device, Objective(settings, kl_scale)
        try:
            self._load(adapter, getattr(torch, settings.dtype))
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            place = adapter or settings.hf_checkpoint
            raise UsageError(f"cannot load the weights in {place}: {str(error).splitlines()[0]}") from None
        network = Network(self.model.to(device), settings, "trainer", device, hooked=True)
        if not (routed := settings.use_rollout_routing_replay):  # A second forward pass would route by itself.
            recompute_layers(blocks(self.model), lambda: True)
        self.score = LogProbModel(network, settings.rollout_temperature, replay_routing=routed)
        self.passes = 0
        self.loss_gradients: list[float] = []
        """For each trajectory of the first pass, the norm of the loss's gradient with respect to its log-probs."""

    def _load(self, adapter: Path | None, dtype: torch.dtype) -> None:
        settings = self._settings
        self.model = model = load_model(settings.hf_checkpoint, settings, dtype)
        if settings.lora_rank:
            lora = Adapter(model, settings)
        elif has_towers(model.config):
            prepare_for_training(model.base_model, settings)
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for name, value in lora.read(adapter, list(self.trained)).items() if adapter else ():
            self.trained[name].data.copy_(value)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)

    def _micro_batches(self, batch: Batch) -> Iterator[Batch]:
        settings, network = self._settings, self.score.network
        tokens = min(settings.pass_tokens, CPU_PASS_TOKENS) if self.device.type == "cpu" else settings.pass_tokens
        marked, _ = MediaTable(network.processor).mark_batch(batch)
        for indices in plan_micro_batches(marked, tokens, settings.samples_per_pass, packed=network.fast):
            yield [batch[index] for index in indices]

    def loss(self, inputs: LossInputs) -> torch.Tensor:
        try:
            return self.objective(inputs)
        except RelaxError:
            raise
        except Exception as error:
            frames = users_frames(traceback.extract_tb(error.__traceback__))
            place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
            raise UsageError(f"the loss raised {type(error).__name__}: {error}{place}.") from None

    def gradient(self, batch: Batch) -> Gradient:
        """One pass. Each token keeps the weight that it had in the whole update, so the parts' gradients add up."""
        for part in self._micro_batches(batch):
            inputs = LossInputs.of(part, *self.score(part, self.objective.differentiates_entropy))
            inputs.log_probs.retain_grad()
            self.loss(inputs).backward()
            if not self.passes and (pulls := inputs.log_probs.grad) is not None:
                self.loss_gradients += [float(each.double().norm()) for each in pulls.split(inputs.lengths)]
        return self.finish_pass()

    def finish_pass(self) -> Gradient:
        self.passes += 1
        gradient = {name: parameter.grad for name, parameter in self.trained.items() if parameter.grad is not None}
        self.model.zero_grad()
        return gradient

    def typical_loss_gradient(self) -> float | None:
        finite = [norm for norm in self.loss_gradients if 0 < norm < math.inf]
        return float(np.median(finite)) if finite else None

    def weights_not_finite(self) -> list[str]:
        return [name for name, parameter in self.model.named_parameters() if not parameter.isfinite().all()]
