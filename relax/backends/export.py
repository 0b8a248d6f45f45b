"""Writes a checkpoint's weights as a Hugging Face folder. A LoRA adapter is merged into its model."""

import filecmp
import shutil
import tempfile
from pathlib import Path
from typing import Any

from relax.backends import models
from relax.backends.model_json import read_json
from relax.checkpoint.export import is_occupied, whole_or_nothing
from relax.checkpoint.identity import weights_fingerprint
from relax.checkpoint.store import Checkpoint
from relax.config.settings import Settings
from relax.errors import UsageError

ADAPTER_CONFIG = "adapter_config.json"
MERGED: dict[str, Any] = {"lora_rank": 0, "lora_alpha": None, "lora_target_modules": []}
"""The settings that change once a run's adapter is merged into its model."""


def is_adapter(checkpoint: Path) -> bool:
    return (checkpoint / "model" / ADAPTER_CONFIG).exists()


def export_model(
    checkpoint: Path, target: Path, base: str | None = None, trust_remote_code: bool = False, dtype: str | None = None
) -> None:
    """`base` says where an adapter's model is, if that has moved. Without a `dtype`, the weights keep theirs."""
    with whole_or_nothing(target) as folder:
        ignored = shutil.ignore_patterns("adapter_*")
        shutil.copytree(checkpoint / "model", folder, ignore=ignored, dirs_exist_ok=True)
        source = _merge(checkpoint, folder, base, trust_remote_code) if is_adapter(checkpoint) else checkpoint / "model"
        if dtype:
            _cast(folder, dtype, trust_remote_code)
        if dtype or is_adapter(checkpoint):  # transformers has saved the model, and it drops these.
            from relax.backends.carry_over import carry_over

            carry_over(source, folder, models.load_config(str(folder), trust_remote_code))


def is_export_of(checkpoint: Path, target: Path, base: str | None, trust_remote_code: bool) -> bool:
    """False if `target` is free. Raises if it holds anything but the checkpoint's weights."""
    if not is_occupied(target):
        return False
    with tempfile.TemporaryDirectory(prefix=".export-", dir=checkpoint.parent) as scratch:
        source = checkpoint / "model"
        if is_adapter(checkpoint):
            export_model(checkpoint, source := Path(scratch), base, trust_remote_code)
        files = [file.name for file in source.glob("*.safetensors")]
        if filecmp.cmpfiles(source, target, files, shallow=False)[0] != files:
            raise UsageError(
                f"--save-hf {target} does not hold the weights of {checkpoint}. Choose another, or remove it."
            )
    return True


def _load(name: str, score_head: bool, dtype: str, trust_remote_code: bool) -> Any:
    import torch

    from relax.backends.torch.loading import load_model

    settings = Settings(algorithm="reward" if score_head else "sft", trust_remote_code=trust_remote_code)
    return load_model(name, settings, getattr(torch, dtype))


def _save(model: Any, folder: Path) -> None:
    from relax.backends.torch.loading import save_model

    save_model(model, folder)


def _cast(folder: Path, dtype: str, trust_remote_code: bool) -> None:
    """Casts through transformers, which knows the tensors that must stay in fp32."""
    scores = models.has_score_head(models.load_config(str(folder), trust_remote_code))
    model = _load(str(folder), scores, dtype, trust_remote_code)
    for file in (*folder.glob("*.safetensors"), *folder.glob("*.safetensors.index.json")):
        file.unlink()
    _save(model, folder)


def recorded_base(checkpoint: Path) -> str:
    return str(read_json(checkpoint / "model" / ADAPTER_CONFIG)["base_model_name_or_path"])


def base_folder(checkpoint: Path, base: str | None, flag: str = "--hf-checkpoint") -> Path:
    """Where an adapter's model is: at `base`, which the user gives by `flag`, or else where it was in training."""
    base = base or recorded_base(checkpoint)
    try:
        folder = models.model_folder(base)
        same = weights_fingerprint(folder) == Checkpoint.read(checkpoint).state["identity"]["hf_checkpoint"]
    except UsageError as error:
        raise UsageError(f"the adapter needs its model: {error} Say where it is with {flag}.") from None
    if not same:
        raise UsageError(f"{base} is not the model that the adapter in {checkpoint} was trained on.")
    return folder


def _merge(checkpoint: Path, folder: Path, base: str | None, trust_remote_code: bool) -> Path:
    """Returns the folder of the base model."""
    try:
        import peft
    except ImportError:
        raise UsageError("merging a LoRA adapter needs an extra: pip install 'relax-rl[lora]'") from None
    config, source = read_json(checkpoint / "model" / ADAPTER_CONFIG), base_folder(checkpoint, base)
    model = _load(str(source), config["task_type"] == "SEQ_CLS", "float32", trust_remote_code)
    _save(peft.PeftModel.from_pretrained(model, checkpoint / "model").merge_and_unload(), folder)
    return source
