"""AdamW over fp32 master weights, whatever dtype the model computes in."""

import math
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from relax.backends.media.towers import tower_of
from relax.backends.models import has_towers
from relax.backends.protocols import BeforeStep
from relax.backends.torch.sharding import Unsharded
from relax.config.settings import Settings

# How many values of each tensor `weight_update_ratio` is estimated from.
PROBE_SIZE = 1024


def _accumulate(master: torch.Tensor, parameter: torch.Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def _square(gradient: torch.Tensor) -> torch.Tensor:
    return torch.dot(gradient.flatten(), gradient.flatten())


class MasterOptimizer:
    """Takes an fp32 model, and leaves it in `dtype`. Frozen weights get no master and no state.

    bf16 has 8 bits of precision, so a step of 1e-6 on a weight of 0.02 would round to nothing. Gradients are added
    up, and steps are taken, in fp32; the model gets a rounded copy. In fp32 the model's weights are the masters, and
    under FSDP its shards are.
    """

    def __init__(self, model: Any, dtype: torch.dtype, settings: Settings, sharding: Unsharded) -> None:
        self._clip, self._sharding, self._in_backward = settings.clip_grad, sharding, settings.optimizer_in_backward
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.masters = {name: sharding.local(parameter) for name, parameter in self.parameters.items()}
        self._casts_down = dtype != torch.float32 and not sharding.sharded
        if self._casts_down:
            for name, parameter in self.parameters.items():
                self.masters[name] = parameter.detach()
                parameter.register_post_accumulate_grad_hook(partial(_accumulate, self.masters[name]))
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
        if self._in_backward:
            for name, parameter in self.parameters.items():
                parameter.register_post_accumulate_grad_hook(partial(self._step_one, name))
        self._weight_decay, kinds = settings.weight_decay, dict[tuple[bool, str | None], list[torch.Tensor]]()
        for name, master in self.masters.items():
            decays = master.dim() > 1 and not name.endswith("bias")  # A stack of experts' biases has two dimensions.
            kinds.setdefault((decays, tower_of(name) if has_towers(model.config) else None), []).append(master)
        groups = [{"params": masters, "decays": decays, "tower": tower} for (decays, tower), masters in kinds.items()]
        betas = (settings.adam_beta1, settings.adam_beta2)
        self._adam = torch.optim.AdamW(groups, betas=betas, eps=settings.adam_eps, fused=True)
        self._squares: list[torch.Tensor] = []

    @torch.no_grad()
    def begin(self, lr: float, idle_towers: Collection[str] = ()) -> None:
        """Call it before the update's first backward pass."""
        for group in self._adam.param_groups:
            group["lr"] = lr
            group["weight_decay"] = self._weight_decay * (group["decays"] and group["tower"] not in idle_towers)
        self._follow_shards()
        self._before, self._squares = self._probe(), []

    def _follow_shards(self) -> None:
        """FSDP gives a shard new memory when it moves or pads it."""
        if self._sharding.sharded:
            for name, parameter in self.parameters.items():
                self.masters[name].data = self._sharding.local(parameter)

    @torch.no_grad()
    def _step_one(self, name: str, parameter: torch.Tensor) -> None:
        """Steps one parameter. Adam skips all the others, since they have no gradient."""
        master = self.masters[name]
        assert master.grad is not None
        self._squares.append(_square(master.grad))
        if self._squares[-1].isfinite():
            self._adam.step()
            if self._casts_down:
                parameter.copy_(master)
        master.grad = None

    @torch.no_grad()
    def step(self, before_step: BeforeStep | None = None) -> tuple[float, float]:
        """Steps and clears the gradients. Returns their norm, and the size of the change relative to the weights."""
        gradients = [] if self._in_backward else self._gradients()
        squares = torch.stack(self._squares + list(map(_square, gradients)))
        norm = math.sqrt(sum(self._sharding.all_gather_object(float(squares.double().sum()))))
        if before_step:
            before_step(norm)
        if gradients and math.isfinite(norm):
            if 0 < self._clip < norm:
                torch._foreach_mul_(gradients, self._clip / (norm + 1e-6))
            self._adam.step()
            self.refresh_model()
        self._adam.zero_grad()
        sizes = float((self._probe() - self._before).square().sum()), float(self._before.square().sum())
        change, size = map(sum, zip(*self._sharding.all_gather_object(sizes), strict=True))
        return norm, math.sqrt(change / size)

    def _gradients(self) -> list[torch.Tensor]:
        self._follow_shards()
        for name, master in self.masters.items():
            parameter = self.parameters[name]
            if self._sharding.sharded and parameter.grad is not None:
                master.grad, parameter.grad = self._sharding.local(parameter.grad), None
            if master.grad is None:  # An expert that no token chose still decays and keeps its momentum.
                master.grad = torch.zeros_like(master)
        return [master.grad for master in self.masters.values() if master.grad is not None]

    def _probe(self) -> torch.Tensor:
        """Evenly spaced weights, scaled so that their norm estimates the norm of all."""
        strides = [(m, m.numel() // PROBE_SIZE | 1) for m in self.masters.values()]
        return torch.cat([master.flatten()[::stride] * math.sqrt(stride) for master, stride in strides])

    @torch.no_grad()
    def refresh_model(self) -> None:
        if self._casts_down:
            for name, parameter in self.parameters.items():
                parameter.copy_(self.masters[name])

    def move_to(self, device: torch.device | str) -> None:
        for master in self.masters.values():
            master.data = master.data.to(device)
            state = self._adam.state.get(master, {})
            state.update({key: value.to(device) for key, value in state.items()})
        self._follow_shards()

    def state(self) -> dict[str, torch.Tensor]:
        """Collective. The first rank gets Adam's state unsharded, so any number of ranks can load it."""
        state = {}
        for name, master in self.masters.items():
            for key, value in self._adam.state.get(master, {}).items():
                full = self._sharding.gather(value, self.parameters[name]) if value.dim() else value
                if self._sharding.rank.rank == 0:
                    state[f"{name}/{key}"] = full.cpu()
        return state

    @torch.no_grad()
    def load(self, read: Callable[[str, slice], torch.Tensor], file: Path) -> None:
        """`read` gives some rows of a weight."""
        self._follow_shards()
        for name, master in self.masters.items():
            master.copy_(read(name, self._sharding.rows(len(self.parameters[name]))))
        self.refresh_model()
        self._adam.state.clear()
        with safe_open(file, "pt") as stored:
            for entry in stored.keys():  # noqa: SIM118 (not a dict)
                name, key = entry.split("/")
                master, value = self.masters[name], stored.get_tensor(entry)
                value = value[self._sharding.rows(len(value))] if value.dim() else value
                self._adam.state[master][key] = value.to(master.device, copy=True)
