"""Detects a checkpoint's format, reads it, writes it in another format, and verifies the result."""

import json
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import save_torch_state_dict
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from relax.backends import models
from relax.backends.model_json import weight_map
from relax.backends.tensor_files import EMBEDDING, HEAD
from relax.checkpoint.export import whole_or_nothing
from relax.convert import meta, names
from relax.convert.files import read_distributed, read_tensors
from relax.convert.names import Weights
from relax.errors import RelaxError, UsageError

FORMATS = {"hf": "Hugging Face", "meta": "Meta", "torchtune": "torchtune", "dcp": "PyTorch distributed"}
TORCHTUNE_FILE = "torchtune_model.pt"
_NOT_WEIGHTS = ("rope.freqs", "rotary_emb.inv_freq")
_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.jinja")


@dataclass(frozen=True)
class Model:
    format: str
    config: Any
    weights: Weights
    """The tensors under Hugging Face's names, without a tied output head."""
    folder: Path


def _hugging_face_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (index := folder / f"{name}.index.json").exists():
            return [folder / Path(shard).name for shard in dict.fromkeys(weight_map(index).values())]
        if (folder / name).exists():
            return [folder / name]
    return []


def _read_raw(path: Path) -> tuple[str | None, Weights]:
    """Returns the format (None if only the tensor names can tell), and the tensors as they are named on disk."""
    folder = path.parent if path.is_file() else path
    has_meta_files = (folder / meta.PARAMS).exists() and any(folder.glob("consolidated.*.pth"))
    if has_meta_files and (path == folder or path.match("consolidated.*")):
        return "meta", meta.read_shards(folder)
    if path.is_file():
        return None, read_tensors(path)
    if (path / ".metadata").exists():
        return "dcp", read_distributed(path)
    if files := _hugging_face_files(path):
        return "hf", {name: weight for file in files for name, weight in read_tensors(file).items()}
    candidates = [file for pattern in ("*.pt", "*.pth", "*.bin") for file in path.glob(pattern)]
    if len(candidates := [file for file in candidates if not file.name.startswith(("recipe_state", "adapter"))]) == 1:
        return None, read_tensors(candidates[0])
    found = (
        "Expected are model.safetensors or pytorch_model.bin, or an index of them; consolidated.00.pth with "
        "params.json; one .pt file; or .metadata."
    )
    if candidates:
        found = f"Name one of {', '.join(sorted(file.name for file in candidates))}."
    raise UsageError(f"cannot tell which checkpoint {path} holds. {found}")


def read(path: Path, config_file: Path | None = None) -> Model:
    kind, weights = _read_raw(path)
    weights = {name: weight for name, weight in weights.items() if not name.endswith(_NOT_WEIGHTS)}
    folder, naming = path.parent if path.is_file() else path, names.naming_of(weights)
    if config_file or (folder / "config.json").exists():
        config = models.load_config(str(config_file or folder / "config.json"))
    elif naming != "hf" and (folder / meta.PARAMS).exists():
        config = meta.config_of(folder / meta.PARAMS, weights)
    else:
        raise UsageError(f"{path} does not say what shape its model has. Give its config.json as --model-config.")
    if naming != "hf":
        weights = names.to_hugging_face(weights, config, naming)
    if getattr(config, "tie_word_embeddings", False) and HEAD in weights:
        if not torch.equal(weights.setdefault(EMBEDDING, weights[HEAD]), weights[HEAD]):
            raise UsageError(f"the config ties the output layer to the embedding, but in {path} the two differ.")
        del weights[HEAD]
    if config.model_type in names.FAMILIES:
        _check_shapes(weights, config, path)
    return Model(kind or naming, config, weights, folder)


def _check_shapes(weights: Weights, config: Any, path: Path) -> None:
    kind = AutoModelForSequenceClassification if models.has_score_head(config) else AutoModelForCausalLM
    with torch.device("meta"):
        skeleton = kind.from_config(config)
    for name, parameter in skeleton.named_parameters():
        if name not in weights:
            raise UsageError(f"{path} lacks the tensor {name}. Is a file missing, or the config another model's?")
        if weights[name].shape != parameter.shape:
            shapes = f"{list(weights[name].shape)}, but its config says {list(parameter.shape)}"
            raise UsageError(f"{path}: {name} has shape {shapes}. Is a file missing, or the config another model's?")


def _write(model: Model, kind: str, folder: Path, max_shard_size: str) -> None:
    weights = model.weights if kind in ("hf", "dcp") else names.from_hugging_face(model.weights, model.config, kind)
    if kind == "hf":
        save_torch_state_dict(weights, folder, max_shard_size=max_shard_size, metadata={"format": "pt"})
    elif kind == "dcp":
        with warnings.catch_warnings(action="ignore"):
            dcp.save(weights, checkpoint_id=folder, no_dist=True)
    elif kind == "meta":
        (folder / meta.PARAMS).write_text(json.dumps(meta.params_of(model.config), indent=2))
        torch.save(weights, folder / "consolidated.00.pth")
    else:
        torch.save(weights, folder / TORCHTUNE_FILE)
    model.config.dtype = next(iter(model.weights.values())).dtype
    model.config.save_pretrained(folder)
    for file in (
        file for pattern in (*_TOKENIZER_FILES, *models.COMPANION_FILES) for file in model.folder.glob(pattern)
    ):
        if file.is_file():
            shutil.copyfile(file, folder / file.name)


def _bit_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares bits, so that a NaN equals itself."""
    alike = first.shape == second.shape and first.dtype == second.dtype
    return alike and torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))


def convert(model: Model, kind: str, target: Path, max_shard_size: str = "4GB") -> None:
    """`target` appears only once it has been read back, and found equal to the source."""
    with whole_or_nothing(target) as folder:
        _write(model, kind, folder, max_shard_size)
        written = read(folder).weights
        for name in written.keys() | model.weights.keys():
            if name not in written or name not in model.weights or not _bit_equal(written[name], model.weights[name]):
                raise RelaxError(f"the converted checkpoint differs from its source in {name}, and was not kept.")
