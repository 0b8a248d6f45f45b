"""Megatron's distributed optimizer, around torch's fused AdamW."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch.optim.adamw import adamw

from relax.backends.media.towers import tower_of
from relax.backends.megatron import core
from relax.backends.megatron.mapping import Local
from relax.backends.protocols import BeforeStep
from relax.config.settings import Settings

Kind: TypeAlias = Literal["master", "exp_avg", "exp_avg_sq"]

_LARGE = 1 << 16
_SAMPLE_STRIDE = 251  # A prime, so that a sample does not fall in a few columns.


@dataclass(frozen=True)
class Shard:
    """The slice of a flattened parameter that this data-parallel rank updates, in fp32."""

    span: slice
    main: torch.Tensor
    """Megatron's handle on the master weights, to which it attaches the gradient."""
    state: dict[Kind, torch.Tensor]
    decays: bool
    tower: str | None


class _AdamW:
    """Replaces whichever Adam implementation Megatron chose inside the distributed optimizer.

    Those differ in where they count steps and when they make their state, so one's checkpoint would not resume under
    another. This one is the same on every machine.
    """

    def __init__(self, settings: Settings, param_groups: list[dict[str, Any]]) -> None:
        self.param_groups = param_groups
        self.shards: list[Shard] = []
        self.lr, self.steps_before, self.idle_towers = 0.0, 0, set[str]()
        self._settings = settings

    def step(self) -> None:
        if self._settings.optimizer_cpu_offload:
            batches = [[shard] for shard in self.shards]
        else:
            batches = [[shard for shard in self.shards if self._decays(shard) == decays] for decays in (True, False)]
        for shards in filter(None, batches):
            self._step(shards)

    def _decays(self, shard: Shard) -> bool:
        return shard.decays and shard.tower not in self.idle_towers

    def _step(self, shards: list[Shard]) -> None:
        settings, device = self._settings, shards[0].main.device
        stored = [shard.state["exp_avg"] for shard in shards] + [shard.state["exp_avg_sq"] for shard in shards]
        moments = [original.to(device, non_blocking=True) for original in stored]
        adamw(
            [shard.state["master"] for shard in shards],
            [shard.main.grad for shard in shards],  # type: ignore[misc]
            moments[: len(shards)],
            moments[len(shards) :],
            [],
            list(torch.full((len(shards),), float(self.steps_before), device=device)),
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=self.lr,
            beta1=settings.adam_beta1,
            beta2=settings.adam_beta2,
            eps=settings.adam_eps,
            weight_decay=settings.weight_decay if self._decays(shards[0]) else 0.0,
        )
        for original, moment in zip(stored, moments, strict=True):
            if original is not moment:
                original.copy_(moment)


class Optimizer:
    def __init__(self, settings: Settings, model: core.DistributedDataParallel, local: list[Local]) -> None:
        config = core.OptimizerConfig(
            lr=settings.lr,
            use_distributed_optimizer=True,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
        )
        self._chain = core.get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
        self._clip, self._device = settings.clip_grad, model.module.device
        self._partial = [one.parameter for one in local if one.source.is_partial]
        self._adams: list[_AdamW] = []
        self.shards: dict[Local, Shard] = {}
        self.steps = 0
        by_parameter = {one.parameter: one for one in local}
        # There is one for the experts and one for the rest. On a stage without experts, the first is a stub.
        for part in (part for part in self._chain.chained_optimizers if not part.is_stub_optimizer):
            part.optimizer = adam = _AdamW(settings, part.optimizer.param_groups)
            self._adams.append(adam)
            for parameter, (group, place) in part.model_param_group_index_map.items():
                main, span = adam.param_groups[group]["params"][place], part._get_model_param_range_map(parameter)
                moments_device = "cpu" if settings.optimizer_cpu_offload else main.device
                state: dict[Kind, torch.Tensor] = {
                    "master": main.detach(),
                    "exp_avg": torch.zeros(main.shape, dtype=torch.float32, device=moments_device),
                    "exp_avg_sq": torch.zeros(main.shape, dtype=torch.float32, device=moments_device),
                }
                tower = tower_of(by_parameter[parameter].source.pieces[0].name)
                shard = Shard(slice(span["param"].start, span["param"].end), main, state, parameter.dim() > 1, tower)
                adam.shards.append(shard)
                self.shards[by_parameter[parameter]] = shard

    @torch.no_grad()
    def step(self, lr: float, idle_towers: set[str], before_step: BeforeStep | None = None) -> tuple[float, float]:
        """Returns the gradient's norm before clipping, and the size of the change relative to the weights."""
        self._add_up_partial_gradients()
        self._chain.prepare_grads()
        norm = self._gradient_norm()
        if before_step:
            before_step(norm)
        if not math.isfinite(norm):
            return norm, 0.0
        if self.shards and 0 < self._clip < norm:
            gradients: Any = [shard.main.grad for shard in self.shards.values()]
            torch._foreach_mul_(gradients, self._clip / (norm + 1e-6))
        before = self._sample()
        for adam in self._adams:
            adam.lr, adam.steps_before, adam.idle_towers = lr, self.steps, idle_towers
        self._chain.step_with_ready_grads()
        self.steps += 1
        squares = torch.stack([(self._sample() - before).square().sum(), before.square().sum()])
        dist.all_reduce(squares)
        return norm, float((squares[0] / squares[1]).sqrt())

    def _add_up_partial_gradients(self) -> None:
        group = core.parallel_state.get_tensor_model_parallel_group()
        if self._partial and group.size() > 1:
            gradients = [vars(parameter)["main_grad"].view(-1) for parameter in self._partial]
            dist.all_reduce(total := torch.cat(gradients), group=group)
            torch._foreach_copy_(gradients, total.split(list(map(len, gradients))))

    def _gradient_norm(self) -> float:
        """Megatron's own norm relies on attributes that it sets only on weights that it has initialised itself."""
        gradients: Any = [shard.main.grad for local, shard in self.shards.items() if not local.is_duplicate]
        squares = [torch.zeros((), device=self._device), *(torch.dot(gradient, gradient) for gradient in gradients)]
        total = torch.stack(squares).double().sum()
        dist.all_reduce(total)
        return math.sqrt(total)

    def _sample(self) -> torch.Tensor:
        """A strided sample of the master weights, scaled so that its norm estimates the norm of all of them."""
        samples = [torch.zeros(0, dtype=torch.float64, device=self._device)]
        for local, shard in self.shards.items():
            if not local.is_duplicate:
                stride = _SAMPLE_STRIDE if local.parameter.numel() > _LARGE else 1
                samples.append(shard.state["master"][::stride].double() * math.sqrt(stride))
        return torch.cat(samples)

    def restore(self, kind: Kind, values: Iterable[tuple[Local, torch.Tensor]]) -> None:
        """Takes values shaped like the local parameters. Restoring the master weights also sets the model's."""
        for local, value in values:
            if kind == "master":
                local.parameter.data.copy_(value)
            if shard := self.shards.get(local):
                shard.state[kind].copy_(value.view(-1)[shard.span])
