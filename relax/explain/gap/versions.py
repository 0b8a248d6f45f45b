"""The versions of a run's weights that can be had from the disk."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from relax.backends.export import is_adapter
from relax.backends.models import model_folder
from relax.backends.tensor_files import TensorFiles
from relax.backends.torch.loading import load_model, read_rows
from relax.checkpoint.export import find_checkpoint
from relax.checkpoint.identity import weights_fingerprint
from relax.checkpoint.scores import LOSS_CODE
from relax.checkpoint.store import Checkpoint, CheckpointStore
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.explain.subject import Subject, recorded_settings
from relax.explain.trust import ENGINE_CODE
from relax.record.layout import Row


@dataclass(frozen=True)
class Version:
    """Version N is the weights after step N, which step N + 1 is sampled from."""

    number: int
    checkpoint: Path | None = None
    """None for the weights of --hf-checkpoint."""
    undone_lr: float | None = None
    """The checkpoint is that of the next step, whose one update had this learning rate."""

    def __str__(self) -> str:
        source = f"the checkpoint {self.checkpoint.name}" if self.checkpoint else "--hf-checkpoint"
        return f"version {self.number} ({source}{', with its last update undone' * (self.undone_lr is not None)})"

    @torch.no_grad()
    def load(self, settings: Settings, dtype: str) -> Any:
        """A model in float32, with its weights rounded to `dtype` as the engine's were."""
        model = self._load_exactly(settings)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()
        return model.requires_grad_(False)

    def _load_exactly(self, settings: Settings) -> Any:
        if not self.checkpoint:
            return load_model(settings.hf_checkpoint, settings, torch.float32)
        find_checkpoint(self.checkpoint, "model/" if self.undone_lr is None else "")
        folder, adapter = self.checkpoint / "model", None
        model = load_model(
            settings.hf_checkpoint if is_adapter(self.checkpoint) else str(folder), settings, torch.float32
        )
        if is_adapter(self.checkpoint):
            import peft

            adapter = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        if self.undone_lr is not None:
            _undo_update(model, self.checkpoint, self.undone_lr, settings)
        return adapter.merge_and_unload() if adapter else model


def _undo_update(model: Any, checkpoint: Path, lr: float, settings: Settings) -> None:
    """AdamW's last step is a function of the moments that it left, so it can be taken back."""
    state = _adam_state(checkpoint)
    for name, weight in model.named_parameters():
        if (found := state(name, weight.shape)) and found[2]:
            mean, square, steps = found
            spread = (square.float() / (1 - settings.adam_beta2**steps)).sqrt() + settings.adam_eps
            weight += lr / (1 - settings.adam_beta1**steps) * mean.float() / spread
            if weight.dim() > 1 and not name.endswith("bias"):
                weight /= 1 - lr * settings.weight_decay


def _adam_state(checkpoint: Path) -> Callable[[str, torch.Size], tuple[torch.Tensor, torch.Tensor, float] | None]:
    """Gives a parameter's two moments and its number of steps, or None if it is frozen."""
    if (checkpoint / "optimizer.safetensors").exists():
        stored = TensorFiles(checkpoint, "optimizer.safetensors")

        def of_torch(name: str, _: torch.Size) -> tuple[torch.Tensor, torch.Tensor, float] | None:
            if f"{name}/step" not in stored:
                return None
            return stored.read(f"{name}/exp_avg"), stored.read(f"{name}/exp_avg_sq"), float(stored.read(f"{name}/step"))

        return of_torch
    moments = [TensorFiles(checkpoint / "optimizer" / kind) for kind in ("exp_avg", "exp_avg_sq")]
    steps = json.loads((checkpoint / "optimizer" / "megatron.json").read_text())["steps"]

    def of_megatron(name: str, shape: torch.Size) -> tuple[torch.Tensor, torch.Tensor, float] | None:
        try:
            mean, square = (read_rows(files, name.replace(".default.", "."), shape, slice(None)) for files in moments)
        except UsageError:
            return None
        return mean, square, steps

    return of_megatron


def versions_on_disk(subject: Subject, rows: dict[int, Row]) -> dict[int, Version]:
    """By number. `rows` has the metrics of each step."""
    saved, found = _loaded_checkpoints(subject, min(rows)) | subject.checkpoints(), {}
    for step, folder in saved.items():
        row, settings = rows.get(step, {}), settings_at(subject, step)
        if "lr" in row and settings.updates_per_step == settings.ppo_epochs == 1:
            skipped = row.get("nan_count") or row.get("inf_count")
            found[step - 1] = Version(step - 1, folder, None if skipped else row["lr"])
    found |= {step: Version(step, folder) for step, folder in saved.items()}
    _refuse_another_model(subject)
    return found | {0: Version(0)}


def _loaded_checkpoints(subject: Subject, first_step: int) -> dict[int, Path]:
    """The checkpoint of --load that the run began with, if that is still there."""
    if not subject.settings.load:
        return {}
    load, step = Path(subject.settings.load).expanduser(), first_step - 1
    folder = CheckpointStore(load.parent if load.name == "checkpoints" else load).folders().get(step, load)
    try:
        return {step: folder} if Checkpoint.read(folder).step == step else {}
    except ValueError:
        return {}


def _refuse_another_model(subject: Subject) -> None:
    name = subject.settings.hf_checkpoint
    for folder in subject.checkpoints().values():
        try:
            trained = Checkpoint.read(folder).state["identity"]["hf_checkpoint"]
        except (ValueError, KeyError):
            continue
        if trained != weights_fingerprint(model_folder(name)):
            raise UsageError(f"{name} no longer holds the weights that the run began with. Put those back.")
        return


def settings_at(subject: Subject, step: int) -> Settings:
    """The settings that a step ran with. A later resume may have changed some. Code and paths stay the latest."""
    settings, latest = subject.settings, ("hf_checkpoint", "trust_remote_code", *LOSS_CODE, *ENGINE_CODE)
    for event in reversed(subject.run.events()):
        if event.get("kind") == "start" and event.get("resume_step", -1) >= step:
            changed = {name: before for name, (before, _) in event.get("changed", {}).items() if name not in latest}
            settings = recorded_settings(settings.model_dump(mode="json") | changed) if changed else settings
    return settings
