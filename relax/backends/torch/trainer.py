"""The torch trainer: one device, or several under FSDP2."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from relax.algorithms.interface import Loss, LossInputs
from relax.backends.carry_over import carry_over
from relax.backends.media.placement import MediaTable
from relax.backends.media.towers import idle_towers, prepare_for_training
from relax.backends.models import has_towers, model_folder
from relax.backends.packing import CPU_PASS_TOKENS
from relax.backends.protocols import BeforeStep, Rank, Update
from relax.backends.skeleton import blocks
from relax.backends.sync.contents import stored_buffers
from relax.backends.tensor_files import TensorFiles
from relax.backends.torch import budget
from relax.backends.torch.activations import offloading, recompute_layers
from relax.backends.torch.kernels import in_llama_family
from relax.backends.torch.loading import empty_model, fill, load_model, read_rows, save_model
from relax.backends.torch.lora import Adapter
from relax.backends.torch.micro_batches import assign_to_ranks, plan_micro_batches
from relax.backends.torch.network import Network
from relax.backends.torch.optimizer import MasterOptimizer
from relax.backends.torch.scoring import LogProbModel
from relax.backends.torch.sharding import Sharded, Unsharded
from relax.config.settings import Settings
from relax.sample import Batch, Floats


def _by_trajectory(values: torch.Tensor, batch: Batch) -> list[Floats]:
    return np.split(values.detach().cpu().numpy(), np.cumsum([len(t.targets) for t in batch[:-1]], dtype=int))


class TorchTrainer:
    def __init__(self, settings: Settings, rank: Rank) -> None:
        self._settings, self._rank, self._device = settings, rank, torch.device(rank.device)
        if self._device.index is not None:  # Triton launches on the current device, wherever the tensors are.
            torch.cuda.set_device(self._device)
        self._dtype: torch.dtype = getattr(torch, settings.dtype_on(self._device.type))
        self.model, files = self._open(settings.hf_checkpoint, torch.float32)
        if has_towers(self.model.config) and not settings.lora_rank:
            prepare_for_training(self.model.base_model, settings)
        self._adapter = Adapter(self.model, settings) if settings.lora_rank else None
        self._recompute = settings.recompute == "full"
        self._policy, self._sharding = self._wrap(self.model, files, "trainer")
        self.optimizer = MasterOptimizer(self.model, self._dtype, settings, self._sharding)
        self._reference: tuple[LogProbModel, Unsharded] | None = None
        if settings.loads_reference:
            model, files = self._open(settings.reference_model, self._dtype)
            self._reference = self._wrap(model.requires_grad_(False), files, "reference")
        roots = [self._sharding.root, self._reference[1].root] if self._reference else [self._sharding.root]
        self._root_devices = [(root, next(root.parameters()).device) for root in roots]
        self._arrange_weights()

    def _arrange_weights(self) -> None:
        if not self._sharding.sharded:
            for model in [self._policy, self._reference[0]] if self._reference else [self._policy]:
                model.network.kernels.arrange_weights()

    def _open(self, name: str, dtype: torch.dtype) -> tuple[Any, TensorFiles | None]:
        """If it comes with files, the model is empty, and each rank is to read its own rows from them."""
        unfilled = empty_model(name, self._settings, dtype) if self._rank.world_size > 1 else None
        return unfilled or (load_model(name, self._settings, dtype), None)

    def _wrap(self, model: Any, files: TensorFiles | None, role: str) -> tuple[LogProbModel, Unsharded]:
        settings, sharded, trained = self._settings, self._rank.world_size > 1, role == "trainer"
        hooked = sharded or (trained and (bool(self._adapter) or self._recompute))
        make_network = functools.partial(Network, model, settings, role, self._device, hooked=hooked)
        if files:
            sharding: Unsharded = Sharded(model, self._rank, settings, self._dtype)
            fill(model, files, settings.seed, sharding)
            with torch.no_grad():
                network = sharding.run(make_network)
        elif sharded:  # The trial of an unknown model may raise inside a layer, which FSDP would not recover from.
            network, sharding = make_network(), Sharded(model, self._rank, settings, self._dtype)
        else:
            sharding, network = Unsharded(model.to(self._device), self._rank), make_network()
        if trained and (self._recompute or (network.fast and budget.free_bytes(self._device) is not None)):
            recompute_layers(blocks(model), lambda: self._recompute)
        replay = trained and settings.use_rollout_routing_replay
        return LogProbModel(network, settings.rollout_temperature, replay_routing=replay), sharding

    def _pass_tokens(self, batch: Batch) -> int:
        """By default, what the GPU's free memory holds. This may also turn recomputation on or off."""
        settings, network, free = self._settings, self._policy.network, budget.free_bytes(self._device)
        if free is None or settings.max_tokens_per_gpu or not network.fast:
            return settings.pass_tokens
        free -= sum(
            master.nbytes for master in self.optimizer.masters.values() if master.device.type == self._device.type
        )
        if self._sharding.sharded and not settings.fsdp_reshard_after_forward:
            free -= self._dtype.itemsize * sum(parameter.numel() for parameter in self.model.parameters())
        # The model's own layers keep more than ours, some of it in fp32.
        lean = network.kernels.name == "triton" and in_llama_family(self.model) and not self._adapter
        recompute = True if settings.recompute == "full" else False if settings.use_rollout_routing_replay else None
        tokens, self._recompute = budget.plan_budget(
            self.model.config,
            min(self._sharding.all_gather_object(free)),
            self._dtype.itemsize * (1 if lean else 2),
            max((len(t.tokens) for t in batch), default=0),
            recompute,
        )
        return tokens

    def _micro_batches(
        self, log_prob_model: LogProbModel, batch: Batch, max_tokens: int
    ) -> Iterator[tuple[list[int], Batch, bool]]:
        if self._device.type == "cpu":
            max_tokens = min(max_tokens, CPU_PASS_TOKENS)
        micro_batches = [list(range(len(batch)))]
        if not (self._settings.optimizer_in_backward and torch.is_grad_enabled()):
            network = log_prob_model.network
            marked, _ = MediaTable(network.processor).mark_batch(batch)
            micro_batches = plan_micro_batches(marked, max_tokens, self._settings.samples_per_pass, packed=network.fast)
        for indices, is_real in assign_to_ranks(micro_batches, self._rank.rank, self._rank.world_size):
            yield indices, [batch[index] for index in indices], is_real

    def _in_order(self, found: dict[int, Floats]) -> list[Floats]:
        by_rank = self._sharding.all_gather_object(found)
        every = {index: values for theirs in by_rank for index, values in theirs.items()}
        return [every[index] for index in range(len(every))]

    @contextlib.contextmanager
    def _as_reference(self) -> Iterator[tuple[LogProbModel, Unsharded]]:
        if self._reference:
            yield self._reference
            return
        assert self._adapter, "no reference was loaded, since no KL term is on"
        self._adapter.switch(False)
        try:
            yield self._policy, self._sharding
        finally:
            self._adapter.switch(True)

    @torch.no_grad()
    def log_probs(self, batch: Batch, *, reference: bool = False) -> list[Floats]:
        tokens = self._settings.log_probs_max_tokens_per_gpu or self._pass_tokens(batch)
        found: dict[int, Floats] = {}
        model = self._as_reference() if reference else contextlib.nullcontext((self._policy, self._sharding))
        with model as (log_prob_model, sharding):
            for indices, part, _ in self._micro_batches(log_prob_model, batch, tokens):
                found.update(zip(indices, _by_trajectory(sharding.run(log_prob_model, part)[0], part), strict=True))
        return self._in_order(found)

    def update(self, batch: Batch, loss: Loss, lr: float, before_step: BeforeStep | None = None) -> Update:
        total = 0.0
        log_probs: dict[int, Floats] = {}
        entropies: dict[int, Floats] = {}
        self.optimizer.begin(lr, idle_towers(batch))
        for indices, part, is_real in self._micro_batches(self._policy, batch, self._pass_tokens(batch)):
            with offloading() if self._settings.activation_offload else contextlib.nullcontext():
                inputs = LossInputs.of(part, *self._sharding.run(self._policy, part, loss.differentiates_entropy))
            share = loss(inputs) * is_real
            share.backward()
            total += share.item()
            log_probs.update(zip(indices, _by_trajectory(inputs.log_probs, part), strict=True))
            entropies.update(zip(indices, _by_trajectory(inputs.entropy, part), strict=True))
        norm, ratio = self.optimizer.step(before_step)
        total = sum(self._sharding.all_gather_object(total))
        return Update(total, norm, self._in_order(log_probs), self._in_order(entropies), ratio)

    def _full_tensor(self, parameter: torch.Tensor) -> torch.Tensor:
        return self._sharding.gather(self._sharding.local(parameter), parameter)

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        adapter_only = self._adapter and self._settings.rollout_backend == "torch"
        parameters = self.optimizer.parameters.items() if adapter_only else self.model.named_parameters()
        weights = ((name, self._full_tensor(parameter).to(self._dtype)) for name, parameter in parameters)
        if self._adapter and adapter_only:
            return self._adapter.unmerged(weights)
        return itertools.chain(self._adapter.merged(weights) if self._adapter else weights, stored_buffers(self.model))

    def _saved_parameters(self) -> dict[str, torch.Tensor]:
        return self.optimizer.parameters if self._adapter else dict(self.model.named_parameters())

    @torch.no_grad()
    def _gathered(self, dtype: torch.dtype | None = None) -> dict[torch.Tensor, torch.Tensor]:
        """Collective. The first rank gets each saved parameter's master weights, on the host."""
        held = {}
        for name, parameter in self._saved_parameters().items():
            sharded, masters = self._sharding.sharded, self.optimizer.masters
            full = self._full_tensor(parameter) if sharded else masters.get(name, parameter)
            if self._rank.rank == 0:
                held[parameter] = full.detach().to("cpu", dtype)
        return held

    def _write_model(self, folder: Path, held: dict[torch.Tensor, torch.Tensor]) -> None:
        if self._adapter:
            self._adapter.save(folder, {name: held[p] for name, p in self.optimizer.parameters.items()})
        else:
            state = {name: held.get(tensor, tensor) for name, tensor in self.model.state_dict(keep_vars=True).items()}
            save_model(self.model, folder, state)
            carry_over(model_folder(self._settings.hf_checkpoint), folder, self.model.config)

    def save_weights(self, folder: Path) -> None:
        if held := self._gathered(self._dtype):
            self._write_model(folder, held)

    def weight_bytes(self) -> int:
        return self._dtype.itemsize * sum(parameter.numel() for parameter in self._saved_parameters().values())

    def save(self, folder: Path) -> None:
        held, adam = self._gathered(), self.optimizer.state()
        if self._rank.rank == 0:
            self._write_model(folder / "model", held)
            save_file(adam, folder / "optimizer.safetensors")

    def load(self, folder: Path) -> None:
        files = None
        if self._adapter:
            weights = self._adapter.read(folder / "model", list(self.optimizer.masters))
        else:
            model, files = self._open(str(folder / "model"), torch.float32)
            weights = dict(model.named_parameters())

        def read(name: str, rows: slice) -> torch.Tensor:
            return read_rows(files, name, weights[name].shape, rows) if files else weights[name][rows]

        self.optimizer.load(read, folder / "optimizer.safetensors")

    def offload(self) -> None:
        for root, _ in self._root_devices:
            root.to("cpu")
        self.optimizer.move_to("cpu")
        torch.cuda.empty_cache()

    def onload(self) -> None:
        for root, device in self._root_devices:
            root.to(device)
        self.optimizer.move_to(self._root_devices[0][1])
        self._arrange_weights()
