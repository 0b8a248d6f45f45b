"""AdamW over fp32 master weights, whatever dtype the model computes in."""

import math
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from relax.config.core import OptimizerSettings

# How many values of each tensor `weight_update_ratio` is estimated from.
PROBE_SIZE = 1024


def _accumulate(master: torch.Tensor, parameter: torch.Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


class MasterOptimizer:
    """Takes an fp32 model, and leaves it in `dtype`.

    bf16 has 8 bits of precision, so a step of 1e-6 on a weight of 0.02 would round to nothing. Gradients are added
    up, and steps are taken, in fp32; the model gets a rounded copy. In fp32 the model's weights are the masters.
    """

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype, settings: OptimizerSettings) -> None:
        self._clip = settings.clip_grad
        self._parameters = dict(model.named_parameters())
        self.masters: dict[str, torch.Tensor] = dict(self._parameters)
        if dtype != torch.float32:
            for name, parameter in self._parameters.items():
                self.masters[name] = parameter.detach()
                parameter.data = parameter.data.to(dtype)
                parameter.register_post_accumulate_grad_hook(partial(_accumulate, self.masters[name]))
        groups = [
            {"params": [m for m in self.masters.values() if m.dim() > 1], "weight_decay": settings.weight_decay},
            {"params": [m for m in self.masters.values() if m.dim() <= 1], "weight_decay": 0.0},
        ]
        betas = (settings.adam_beta1, settings.adam_beta2)
        self._adam = torch.optim.AdamW(groups, betas=betas, eps=settings.adam_eps, fused=True)

    @torch.no_grad()
    def step(self, lr: float) -> tuple[float, float]:
        """Uses up the gradients. Returns their norm, and the size of the change relative to the weights."""
        for master in self.masters.values():
            if master.grad is None:  # An expert that no token chose still decays and keeps its momentum.
                master.grad = torch.zeros_like(master)
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        norm = math.sqrt(torch.stack([torch.dot(g.flatten(), g.flatten()) for g in gradients]).double().sum())
        ratio = 0.0
        if math.isfinite(norm):
            if 0 < self._clip < norm:
                torch._foreach_mul_(gradients, self._clip / (norm + 1e-6))
            for group in self._adam.param_groups:
                group["lr"] = lr
            before = self._probe()
            self._adam.step()
            self.refresh_model()
            ratio = float((self._probe() - before).norm() / before.norm())
        self._adam.zero_grad()
        return norm, ratio

    def _probe(self) -> torch.Tensor:
        """Evenly spaced weights, scaled so that their norm estimates the norm of all."""
        strides = [(m, m.numel() // PROBE_SIZE | 1) for m in self.masters.values()]
        return torch.cat([master.flatten()[::stride] * math.sqrt(stride) for master, stride in strides])

    @torch.no_grad()
    def refresh_model(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not self.masters[name]:
                parameter.copy_(self.masters[name])

    def move_to(self, device: torch.device | str) -> None:
        for master in self.masters.values():
            master.data = master.data.to(device)
            state = self._adam.state.get(master, {})
            state.update({key: value.to(device) for key, value in state.items()})

    def save(self, file: Path) -> None:
        states = {name: self._adam.state.get(master, {}) for name, master in self.masters.items()}
        save_file({f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}, file)

    def load(self, file: Path) -> None:
        self._adam.state.clear()
        with safe_open(file, "pt") as stored:
            for entry in stored.keys():  # noqa: SIM118 (not a dict)
                name, key = entry.split("/")
                master = self.masters[name]
                self._adam.state[master][key] = stored.get_tensor(entry).to(master.device, copy=True)
