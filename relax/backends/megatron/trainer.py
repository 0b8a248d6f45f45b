"""One rank of the Megatron trainer."""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from relax.algorithms.interface import Loss, LossInputs
from relax.backends.adapters import ADAPTER_FILE
from relax.backends.carry_over import carry_over
from relax.backends.media.towers import idle_towers
from relax.backends.megatron import core
from relax.backends.megatron.families import for_megatron
from relax.backends.megatron.layers.spec import uses_transformer_engine
from relax.backends.megatron.layout import Layout, check_layout, check_shape
from relax.backends.megatron.lora import Adapter
from relax.backends.megatron.mapping import Local, map_parameters
from relax.backends.megatron.microbatch import MicroBatch, Packer
from relax.backends.megatron.model import Model
from relax.backends.megatron.offload import OffloadedTensors
from relax.backends.megatron.optimizer import Kind, Optimizer
from relax.backends.megatron.process import building_on, join, select_device
from relax.backends.megatron.replay import with_checked_routes
from relax.backends.megatron.weights import Weights, hf_tensors, writing_together
from relax.backends.models import load_config, model_folder
from relax.backends.protocols import BeforeStep, Rank, Update
from relax.backends.quantization import without_quantization
from relax.backends.skeleton import skeleton
from relax.backends.tensor_files import TensorFiles
from relax.config.settings import Settings
from relax.errors import RelaxError, UsageError
from relax.sample import Batch, Floats

logger = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 1


class MegatronTrainer:
    """Implements `Trainer`. Megatron keeps its process groups in globals, so a process holds one layout."""

    def __init__(self, settings: Settings, rank: Rank) -> None:
        self._settings, self._device = settings, torch.device(rank.device)
        self._folder = model_folder(settings.hf_checkpoint)
        self._hf_config = load_config(settings.hf_checkpoint, settings.trust_remote_code)
        if settings.algorithm_spec.trains_scorer:
            family = type(self._hf_config).__name__.removesuffix("Config")
            self._hf_config.architectures, self._hf_config.num_labels = [f"{family}ForSequenceClassification"], 1
        else:  # A critic may have another shape than the flags state.
            check_shape(settings, self._hf_config)
        description = check_layout(settings, self._hf_config, rank.world_size)
        shape = for_megatron(self._hf_config)
        use_te = uses_transformer_engine(settings, rank.device)

        with building_on(self._device):
            join(settings, rank, Layout.of(settings, shape, rank.world_size))
            self._policy = Model(settings, self._hf_config, rank.device)
            files, bare = TensorFiles(self._folder), skeleton(self._hf_config, scores=self._policy.scores)
            self._weights = _checked_weights(self._policy, bare, files, settings)
            self._adapter = Adapter(self._policy, self._weights, bare, settings) if settings.lora_rank else None
            self._trained = self._adapter.weights if self._adapter else self._weights.trained()
            ddp = core.DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
            self._ddp = core.DistributedDataParallel(self._policy.config, ddp, self._policy)
            self._optimizer = Optimizer(settings, self._ddp, self._trained.local)
            self._reference = self._load_reference(rank) if settings.loads_reference else None
        trained = {local.parameter: local for local in self._trained.local}
        values = self._weights.read(files, settings.seed)
        self._optimizer.restore("master", ((trained.get(local.parameter, local), value) for local, value in values))
        if self._adapter:
            self._optimizer.restore("master", self._adapter.start())
        self._offloaded: OffloadedTensors | None = None
        if rank.rank == 0:
            logger.info("Megatron, %s layers, on %s", "Transformer Engine" if use_te else "local", description)

    def _load_reference(self, rank: Rank) -> Model:
        name = self._settings.reference_model
        hf_config = load_config(name, self._settings.trust_remote_code)
        try:
            check_layout(self._settings, hf_config, rank.world_size)
        except UsageError as error:
            raise UsageError(f"the reference model {name}: {error}") from None
        reference = Model(self._settings, hf_config, rank.device).requires_grad_(False)
        files = TensorFiles(model_folder(name))
        for local, value in _checked_weights(reference, skeleton(hf_config), files, self._settings).read(files):
            local.parameter.data.copy_(value)
        return reference

    @torch.no_grad()
    def log_probs(self, batch: Batch, *, reference: bool = False) -> list[Floats]:
        self.onload()
        if reference and not (self._reference or self._adapter):
            raise RelaxError("there is no reference model: one is loaded under --use-kl-loss or --kl-coef.")
        budget = self._settings.log_probs_max_tokens_per_gpu or self._settings.pass_tokens
        model = self._reference if reference and self._reference else self._policy
        as_base = reference and model is self._policy
        with self._adapter.switched_off() if self._adapter and as_base else contextlib.nullcontext():
            return self._run(model, batch, None, budget, reference)[1]

    def update(self, batch: Batch, loss: Loss, lr: float, before_step: BeforeStep | None = None) -> Update:
        self.onload()
        total, log_probs, entropy = self._run(self._policy, batch, loss, self._settings.pass_tokens)
        grad_norm, ratio = self._optimizer.step(lr, idle_towers(batch), before_step)
        if self._adapter:
            self._adapter.merge()
        return Update(total, grad_norm, log_probs, entropy, ratio)

    def _run(
        self, model: Model, batch: Batch, loss: Loss | None, budget: int, reference: bool = False
    ) -> tuple[float, list[Floats], list[Floats]]:
        """Runs the batch through Megatron's pipeline schedule, with a backward pass if there is a loss."""
        replay = self._settings.use_rollout_routing_replay and not reference and model.shape.experts
        packer, routing = _packer(model, replays=bool(replay)), None
        scored = [trajectory for trajectory in batch if len(trajectory.targets)]
        if replay:
            scored = with_checked_routes(scored, model.shape)
            routing = sum(model.shape.has_experts), replay.top_k
        plan = packer.plan(scored, budget, self._settings.samples_per_pass)
        starts = np.cumsum([0, *(len(trajectory.targets) for trajectory in scored)])
        # Exactly one rank reports each trajectory, so a sum over all ranks gives every rank every result.
        scores, total = torch.zeros(2, starts[-1], device=self._device), torch.zeros((), device=self._device)
        reports = model.pg_collection.tp.rank() == 0 and packer.cp_rank == 0

        def finish(part: MicroBatch, hidden: torch.Tensor) -> tuple[torch.Tensor, int, None]:
            log_probs, entropy = model.score(part, hidden, loss is not None and loss.differentiates_entropy)
            share = log_probs[:0].sum()  # A filler's backward pass must still join its peers' collectives.
            if loss is not None and part.members:
                share = share + loss(LossInputs.of([scored[i] for i in part.members], log_probs, entropy))
            if reports and part.members:
                places = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in part.members])
                scores[:, torch.from_numpy(places)] = torch.stack([log_probs, entropy]).detach()
                total.add_(share.detach())
            return share, 0, None

        def forward(parts: Iterator[MicroBatch], wrapped: torch.nn.Module) -> tuple[torch.Tensor, Any]:
            part = next(parts)
            return wrapped(part), functools.partial(finish, part)

        model.train(loss is not None)
        if loss is not None:
            self._ddp.zero_grad_buffer()
        core.get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=(packer.pack(scored, members, routing) for members in plan),
            model=[model if loss is None else self._ddp],
            num_microbatches=len(plan),
            seq_length=budget,
            micro_batch_size=1,
            forward_only=loss is None,
        )
        dist.all_reduce(scores)
        dist.all_reduce(total)
        ends = np.cumsum([len(trajectory.targets) for trajectory in batch], dtype=np.int64)
        log_probs, entropy = (np.split(row, ends)[:-1] for row in scores.cpu().numpy())
        return total.item(), log_probs, entropy

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for_sglang, dtype = self._settings.rollout_backend == "sglang", self._policy.config.params_dtype
        weights = self._trained if self._adapter and not for_sglang else self._weights
        for tensor in weights.tensors:
            if for_sglang:
                yield from weights.matrices(tensor, self._own_weight, dtype)
            else:
                yield tensor.name, weights.gather(tensor, self._own_weight, dtype)

    def _own_weight(self, local: Local) -> torch.Tensor | None:
        group = self._ddp.expt_dp_group if local.source.is_expert else self._ddp.dp_cp_group
        return self._readable(local.parameter.detach()) if group.rank() == 0 else None

    def _own_state(self, kind: Kind, local: Local) -> torch.Tensor | None:
        if (shard := self._optimizer.shards.get(local)) is None:
            return None
        value = torch.zeros(local.parameter.shape, dtype=torch.float32, device=self._device)
        value.view(-1)[shard.span] = self._readable(shard.state[kind])
        return value

    def _readable(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._offloaded.readable(tensor) if self._offloaded else tensor

    def save_weights(self, folder: Path) -> None:
        select_device(self._device)
        if self._adapter:
            self._trained.write(folder, functools.partial(self._own_state, "master"), torch.float32, ADAPTER_FILE)
        else:
            self._weights.write(folder, self._own_weight, self._policy.config.params_dtype)
        with writing_together(folder):
            if dist.get_rank() == 0:
                self._describe(folder)

    def weight_bytes(self) -> int:
        weights, width = (
            (self._trained, 4) if self._adapter else (self._weights, self._policy.config.params_dtype.itemsize)
        )
        return width * sum(math.prod(tensor.shape) for tensor in weights.tensors)

    def save(self, folder: Path) -> None:
        """Everything is stored unsharded and under Hugging Face's names, so any parallel layout can load it."""
        self.save_weights(folder / "model")
        dtype = self._policy.config.params_dtype
        kinds: list[Kind] = ["exp_avg", "exp_avg_sq"]
        for kind in kinds if dtype == torch.float32 or self._adapter else ["master", *kinds]:
            state = functools.partial(self._own_state, kind)
            self._trained.write(folder / "optimizer" / kind, state, torch.float32)
        with writing_together(folder):
            if dist.get_rank() == 0:
                stamp = {"format": CHECKPOINT_FORMAT, "steps": self._optimizer.steps}
                (folder / "optimizer" / "megatron.json").write_text(json.dumps(stamp))

    def _describe(self, folder: Path) -> None:
        if self._adapter:
            self._adapter.save_config(folder)
            return
        config = without_quantization(self._hf_config)
        config.dtype = self._policy.config.params_dtype
        config.save_pretrained(folder)
        carry_over(self._folder, folder, config)
        if (generation := self._folder / "generation_config.json").exists():
            (folder / generation.name).write_bytes(generation.read_bytes())

    def load(self, folder: Path) -> None:
        steps = _saved_steps(folder)
        self.onload()
        saved = TensorFiles(folder / "model", ADAPTER_FILE) if self._adapter else TensorFiles(folder / "model")
        self._optimizer.restore("master", (self._trained if self._adapter else self._weights).read(saved))
        kinds: list[Kind] = ["exp_avg", "exp_avg_sq"]
        for kind in ["master", *kinds] if (folder / "optimizer" / "master").exists() else kinds:
            self._optimizer.restore(kind, self._trained.read(TensorFiles(folder / "optimizer" / kind)))
        if self._adapter:
            self._adapter.merge()
        self._optimizer.steps = steps

    def offload(self) -> None:
        if self._device.type != "cpu":
            self._offload_tensors()
            torch.cuda.empty_cache()

    def _offload_tensors(self) -> None:
        if self._offloaded is None:
            weights = [*self._policy.parameters(), *(self._reference.parameters() if self._reference else ())]
            state = [tensor for shard in self._optimizer.shards.values() for tensor in shard.state.values()]
            self._offloaded = OffloadedTensors(
                keep=weights + [tensor for tensor in state if tensor.device == weights[0].device],
                discard=[parameter.main_grad for parameter in self._ddp.params_with_grad],
            )

    def onload(self) -> None:
        select_device(self._device)
        if self._offloaded:
            self._offloaded.restore()
            self._offloaded = None


def _checked_weights(model: Model, bare: Any, files: TensorFiles, settings: Settings) -> Weights:
    weights = Weights(map_parameters(model), hf_tensors(bare, settings), model.device, files)
    weights.check(files, bare.config)
    return weights


def _packer(model: Model, *, replays: bool) -> Packer:
    groups = model.pg_collection
    # An engine may route one prompt differently for two of its samples, and each must be replayed as it was.
    shares = model.can_share_prefixes and groups.cp.size() == 1 and not replays
    return Packer(
        share_prefixes=shares,
        multiple=groups.tp.size() if model.config.sequence_parallel else 1,
        cp=groups.cp.size(),
        cp_rank=groups.cp.rank(),
        dp=core.parallel_state.get_data_parallel_world_size(),
        dp_rank=core.parallel_state.get_data_parallel_rank(),
        processor=model.processor,
    )


def _saved_steps(folder: Path) -> int:
    file = folder / "optimizer" / "megatron.json"
    if not file.exists():
        raise UsageError(f"{folder} is not a checkpoint of --train-backend megatron: it lacks optimizer/{file.name}.")
    try:
        stamp = json.loads(file.read_bytes())
        version, steps = stamp["format"], int(stamp["steps"])
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file} is damaged: {error!r}") from None
    if version != CHECKPOINT_FORMAT:
        raise UsageError(f"{file} has format {version!r}, and this version of Relax reads {CHECKPOINT_FORMAT}.")
    return steps
