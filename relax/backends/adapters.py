"""What both trainers and the torch engine agree on about a LoRA adapter."""

from typing import Any

import torch

from relax.backends.skeleton import blocks
from relax.config.settings import Settings
from relax.errors import UsageError

ADAPTER_FILE = "adapter_model.safetensors"
STORED_PREFIX = "base_model.model."
FACTORS = ("lora_A", "lora_B")


def adapted_layers(model: Any, settings: Settings) -> list[str]:
    inside = {module for block in blocks(model) for module in block.modules() if type(module) is torch.nn.Linear}
    names = [name for name, module in model.named_modules() if module in inside]
    for wanted in settings.lora_target_modules or [""]:
        if not any(name.endswith(f".{wanted}") or not wanted for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names})) or "none"
            raise UsageError(f"--lora-target-modules {wanted}: the linear layers of this model's blocks are: {known}.")
    suffixes = tuple(f".{wanted}" for wanted in settings.lora_target_modules) or ("",)
    return [name for name in names if name.endswith(suffixes)]


def peft_config(model: Any, settings: Settings) -> Any:
    import peft

    return peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_scale * settings.lora_rank,
        target_modules=adapted_layers(model, settings),
        task_type="SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM",
    )


def merged_weight(weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.addmm(weight.float(), up.float(), down.float(), alpha=scale).to(weight.dtype)
