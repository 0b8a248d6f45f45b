"""LoRA: peft's adapter in the trainer, and its product added to the engine's own weights."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from relax.backends.adapters import ADAPTER_FILE, FACTORS, STORED_PREFIX, adapted_layers, merged_weight, peft_config
from relax.config.settings import Settings
from relax.errors import RelaxError


def adapted_weights(model: Any, settings: Settings) -> set[str]:
    return {f"{name}.weight" for name in adapted_layers(model, settings)}


class Adapter:
    """Freezes a model, and puts the adapter into its layers. A score head is trained in full."""

    def __init__(self, model: Any, settings: Settings) -> None:
        import peft

        self._scale = settings.lora_scale
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)  # Every rank and every restart gets the same initial adapter.
            self._peft = peft.get_peft_model(model, peft_config(model, settings)).eval()
        self._config = self._peft.peft_config["default"]
        self._config.base_model_name_or_path = settings.hf_checkpoint
        self._switches = [module for module in model.modules() if hasattr(module, "_disable_adapters")]

    def switch(self, on: bool) -> None:
        """Turns the adapter off for the reference. peft's own switch also freezes weights, which FSDP must not see."""
        for module in self._switches:
            module._disable_adapters = not on

    def unmerged(self, trained: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name.removesuffix(".default.weight"), tensor) for name, tensor in trained)

    def merged(self, weights: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Merges each adapter into its layer. `weights` gives the base weight first, and then lora_A and lora_B."""
        held: list[torch.Tensor] = []
        for name, tensor in weights:
            if name.endswith((".base_layer.weight", ".lora_A.default.weight")):
                held.append(tensor)
            elif name.endswith(".lora_B.default.weight"):
                yield name.replace(".lora_B.default", ""), merged_weight(held[0], held[1], tensor, self._scale)
                held.clear()
            else:
                yield name.replace(".base_layer", ""), tensor

    def save(self, folder: Path, trained: Mapping[str, torch.Tensor]) -> None:
        """Saves in peft's format, so that both peft and transformers can load the folder."""
        self._config.save_pretrained(folder)
        save_file({_stored(name): tensor for name, tensor in trained.items()}, folder / ADAPTER_FILE, {"format": "pt"})

    def read(self, folder: Path, names: list[str]) -> dict[str, torch.Tensor]:
        stored = load_file(folder / ADAPTER_FILE)
        return {name: stored[_stored(name)] for name in names}


def _stored(name: str) -> str:
    return STORED_PREFIX + name.replace(".modules_to_save.default", "").replace(".default.", ".")


class Merger:
    """Keeps a copy of each adapted weight in host memory, so that rounding never adds up over the versions."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], scale: float) -> None:
        self._parameters, self._scale = parameters, scale
        self._bases: dict[str, torch.Tensor] = {}
        self._down: dict[str, torch.Tensor] = {}

    def take(self, name: str, tensor: torch.Tensor) -> set[str]:
        """Takes a layer's lora_A or lora_B. Returns the names of the weights that are now up to date."""
        layer, _, factor = name.rpartition(".")
        if factor not in FACTORS or (weight := f"{layer}.weight") not in self._parameters:
            raise RelaxError(f"size mismatch: the engine has no layer for the adapter {name}.")
        if factor == FACTORS[0]:
            self._down[weight] = tensor.clone()
            return set()
        if weight not in self._down:
            return set()
        target = self._parameters[weight]
        if weight not in self._bases:
            self._bases[weight] = target.to("cpu", copy=True)
        target.copy_(merged_weight(self._bases[weight].to(target.device), self._down.pop(weight), tensor, self._scale))
        return {weight}
