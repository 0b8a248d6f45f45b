"""Converts between the ranks' shards and full Hugging Face tensors, in memory and on disk."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig

from relax.backends.megatron.mapping import EMBEDDING, HEAD, Local, Piece
from relax.backends.models import has_score_head
from relax.backends.score_head import SCORE, new_score_head
from relax.errors import UsageError

SHARD_BYTES = 2 << 30

Contribution: TypeAlias = Callable[[Local], torch.Tensor | None]
"""What this rank adds to an export, in the parameter's shape, with zeros for the elements that other ranks own."""


@dataclass(frozen=True)
class HFParameter:
    """One parameter of the transformers model."""

    name: str
    shape: tuple[int, ...]

    def on_disk(self) -> dict[str, tuple[Any, ...]]:
        """The tensors that hold it on disk, each with its index in this one. Only experts are stored apart."""
        stem, _, kind = self.name.rpartition(".")
        experts = range(self.shape[0])
        if kind == "down_proj":
            return {f"{stem}.{expert}.down_proj.weight": (expert,) for expert in experts}
        if kind == "gate_up_proj":
            halves = {"gate": slice(0, self.shape[1] // 2), "up": slice(self.shape[1] // 2, None)}
            return {f"{stem}.{e}.{half}_proj.weight": (e, rows) for e in experts for half, rows in halves.items()}
        return {self.name: ()}


class Weights:
    """Maps a model's local parameters to the Hugging Face parameters that they are shards of."""

    def __init__(self, local: list[Local], hf_config: PreTrainedConfig, device: torch.device) -> None:
        kind = AutoModelForSequenceClassification if has_score_head(hf_config) else AutoModelForCausalLM
        with torch.device("meta"):
            skeleton = kind.from_config(hf_config)
        self.local, self._device = local, device
        self.hf_parameters = [
            HFParameter(name, tuple(parameter.shape)) for name, parameter in skeleton.named_parameters()
        ]
        self._locations = {
            name: (hf_param, index) for hf_param in self.hf_parameters for name, index in hf_param.on_disk().items()
        }
        self._own_pieces: dict[HFParameter, list[tuple[Local, Piece]]] = defaultdict(list)
        for one in local:
            for piece in [] if one.is_duplicate else one.pieces:
                self._own_pieces[self._locations[piece.name][0]].append((one, piece))

    def read(self, folder: Path, seed: int = 0) -> Iterator[tuple[Local, torch.Tensor]]:
        """The value of each local parameter, in fp32 on the host. A rank reads only its own blocks."""
        files = _TensorFiles(folder)
        for local in self.local:
            value = torch.zeros(local.parameter.shape, dtype=torch.float32)
            for piece in local.pieces:
                hf_param, index = self._locations[piece.name]
                if piece.name == SCORE and SCORE not in files:
                    block = new_score_head(hf_param.shape[1], seed)
                elif index and hf_param.name in files:  # transformers can also save the experts fused.
                    block = files.read(hf_param.name, hf_param.shape, index)[piece.block]
                else:
                    # Of two tied tensors, the checkpoint may hold only the head.
                    name = HEAD if piece.name == EMBEDDING and self._only_head_in(files) else piece.name
                    block = files.read(name, torch.empty(hf_param.shape, device="meta")[index].shape, piece.block)
                target = piece.view(value)
                target.copy_(block.reshape(target.shape))
            yield local, value

    def _only_head_in(self, files: _TensorFiles) -> bool:
        return HEAD not in self._locations and HEAD in files and EMBEDDING not in files

    def gather(self, hf_param: HFParameter, contribution: Contribution, dtype: torch.dtype) -> torch.Tensor:
        """Collective. Each element has one owner and is zero elsewhere, so a sum of the bits joins them exactly."""
        count = math.prod(hf_param.shape)
        words = torch.zeros(math.ceil(count * dtype.itemsize / 4), dtype=torch.int32, device=self._device)
        tensor = words.view(dtype)[:count].view(hf_param.shape)
        for local, piece in self._own_pieces[hf_param]:
            if (value := contribution(local)) is not None:
                target = tensor[self._locations[piece.name][1]][piece.block]
                target.copy_(piece.view(value).reshape(target.shape))
        if dist.get_world_size() > 1:
            dist.all_reduce(words)
        return tensor

    def write(self, folder: Path, contribution: Contribution, dtype: torch.dtype) -> None:
        """Collective. The ranks take the shards in turn and write at the same time, each holding only one."""
        shards = self._shards(dtype)
        names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
        names = names if len(shards) > 1 else ["model.safetensors"]
        rank, ranks = dist.get_rank(), dist.get_world_size()
        for first in range(0, len(shards), ranks):
            held: dict[str, torch.Tensor] = {}
            for writer, shard in enumerate(shards[first : first + ranks]):
                for hf_param in shard:
                    tensor = self.gather(hf_param, contribution, dtype)
                    if writer == rank:
                        held |= {name: tensor[index].to("cpu", copy=True) for name, index in hf_param.on_disk().items()}
            with writing_together(folder):
                if held:
                    folder.mkdir(parents=True, exist_ok=True)
                    save_file(held, folder / names[first + rank], metadata={"format": "pt"})
        if len(shards) > 1:
            size = sum(math.prod(hf_param.shape) for hf_param in self.hf_parameters) * dtype.itemsize
            places = {
                name: file for file, shard in zip(names, shards, strict=True) for w in shard for name in w.on_disk()
            }
            index = {"metadata": {"total_size": size}, "weight_map": places}
            with writing_together(folder):
                if rank == 0:
                    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _shards(self, dtype: torch.dtype) -> list[list[HFParameter]]:
        shards: list[list[HFParameter]] = []
        used = 0
        for hf_param in self.hf_parameters:
            size = math.prod(hf_param.shape) * dtype.itemsize
            if not shards or used + size > SHARD_BYTES:
                shards.append([])
                used = 0
            shards[-1].append(hf_param)
            used += size
        return shards


@contextlib.contextmanager
def writing_together(folder: Path) -> Iterator[None]:
    """Collective. If one rank cannot write, all of them raise, and none is left waiting in the next collective."""
    failure, failures = None, [None] * dist.get_world_size()
    try:
        yield
    except (OSError, SafetensorError) as error:
        failure = f"rank {dist.get_rank()} cannot write to {folder}: {error}"
    dist.all_gather_object(failures, failure)
    if first := next(filter(None, failures), None):
        raise OSError(first)


class _TensorFiles:
    """The tensors of a Hugging Face folder, mapped into memory a file at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open = functools.lru_cache(maxsize=2)(_open)
        self._places: dict[str, Path] = {}
        for single in (folder / "model.safetensors", folder / "pytorch_model.bin"):
            index = single.with_name(single.name + ".index.json")
            if single.exists():
                self._places = dict.fromkeys(self._open(single), single)
                return
            if index.exists():
                self._places = {name: folder / file for name, file in _weight_map(index).items()}
                return

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, shape: tuple[int, ...], index: tuple[Any, ...]) -> torch.Tensor:
        stored = self._open(self._places[name]).get(name) if name in self else None
        if stored is None:
            raise UsageError(f"the weights in {self._folder} lack the tensor {name}.")
        found = list(stored.shape) if torch.is_tensor(stored) else stored.get_shape()
        if found != list(shape):
            raise UsageError(f"{self._places[name]}: {name} has shape {found}, but the model's is {list(shape)}.")
        return stored[index]


def _weight_map(index: Path) -> dict[str, str]:
    try:
        return dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{index} is not an index of weights: {error!r}") from None


def _open(file: Path) -> dict[str, Any]:
    try:
        if file.suffix == ".bin":
            return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
        handle = safe_open(file, framework="pt")
        return {name: handle.get_slice(name) for name in handle.offset_keys()}
    except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise UsageError(f"cannot read the weights in {file}: {error}") from None
