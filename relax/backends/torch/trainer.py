"""The torch trainer: one process, one device."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from relax.algorithms.interface import Loss, LossInputs
from relax.backends.packing import CPU_PASS_TOKENS, model_inputs, split
from relax.backends.protocols import Rank, Update
from relax.backends.torch.network import Network, load_model
from relax.backends.torch.optimizer import MasterOptimizer
from relax.backends.torch.scoring import Scorer
from relax.config.settings import Settings
from relax.sample import Batch, Floats


def _by_trajectory(values: torch.Tensor, batch: Batch) -> list[Floats]:
    return np.split(values.detach().cpu().numpy(), np.cumsum([len(t.targets) for t in batch[:-1]], dtype=int))


class TorchTrainer:
    def __init__(self, settings: Settings, rank: Rank) -> None:
        self._settings, self._device = settings, torch.device(rank.device)
        dtype: torch.dtype = getattr(torch, settings.dtype_on(self._device.type))
        self.model = load_model(settings.hf_checkpoint, settings, torch.float32).to(self._device)
        self.optimizer = MasterOptimizer(self.model, dtype, settings)
        self._policy = Scorer(
            Network(self.model, settings, "trainer"),
            settings.rollout_temperature,
            replay_routing=settings.use_rollout_routing_replay,
        )
        self._reference = None
        if settings.needs_reference:
            model = load_model(settings.ref_load or settings.hf_checkpoint, settings, dtype).to(self._device)
            self._reference = Scorer(Network(model, settings, "reference"), settings.rollout_temperature)

    def _micro_batches(self, batch: Batch, max_tokens: int) -> Iterator[tuple[list[int], Batch]]:
        at_most = self._settings.samples_per_pass if self._policy.network.fast else 1
        if self._device.type == "cpu":
            max_tokens = min(max_tokens, CPU_PASS_TOKENS)
        for indices in split(model_inputs(batch), max_tokens, at_most):
            yield indices, [batch[index] for index in indices]

    @torch.no_grad()
    def log_probs(self, batch: Batch, *, reference: bool = False) -> list[Floats]:
        scorer = self._reference if reference else self._policy
        assert scorer is not None, "no reference was loaded, since no KL term is on"
        budget = self._settings.log_probs_max_tokens_per_gpu or self._settings.max_tokens_per_gpu
        found: dict[int, Floats] = {}
        for indices, part in self._micro_batches(batch, budget):
            found.update(zip(indices, _by_trajectory(scorer(part)[0], part), strict=True))
        return [found[index] for index in range(len(batch))]

    def update(self, batch: Batch, loss: Loss, lr: float) -> Update:
        total = 0.0
        log_probs: dict[int, Floats] = {}
        entropies: dict[int, Floats] = {}
        for indices, part in self._micro_batches(batch, self._settings.max_tokens_per_gpu):
            inputs = LossInputs.of(part, *self._policy(part, loss.differentiates_entropy))
            share = loss(inputs)
            share.backward()
            total += share.item()
            log_probs.update(zip(indices, _by_trajectory(inputs.log_probs, part), strict=True))
            entropies.update(zip(indices, _by_trajectory(inputs.entropy, part), strict=True))
        norm, ratio = self.optimizer.step(lr)
        order = range(len(batch))
        return Update(total, norm, [log_probs[i] for i in order], [entropies[i] for i in order], ratio)

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.model.named_parameters()

    def save(self, folder: Path) -> None:
        masters = {name: master.detach() for name, master in self.optimizer.masters.items()}
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        state = {
            name: masters[names[tensor]] if tensor in names else tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
        }
        self.model.save_pretrained(folder / "model", state_dict=state, max_shard_size="4GB")
        self.optimizer.save(folder / "optimizer.safetensors")

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        stored = load_model(str(folder / "model"), self._settings, torch.float32)
        for name, parameter in stored.named_parameters():
            self.optimizer.masters[name].copy_(parameter)
        self.optimizer.refresh_model()
        self.optimizer.load(folder / "optimizer.safetensors")

    def _move_to(self, device: torch.device) -> None:
        self.model.to(device)
        self.optimizer.move_to(device)
        if self._reference:
            self._reference.network.model.to(device)

    def offload(self) -> None:
        self._move_to(torch.device("cpu"))
        torch.cuda.empty_cache()

    def onload(self) -> None:
        self._move_to(self._device)
