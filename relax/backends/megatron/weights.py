"""Converts between the ranks' shards and full Hugging Face tensors, in memory and on disk."""

from __future__ import annotations

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file

from relax.backends.carry_over import carried_tensors
from relax.backends.media.towers import is_frozen, tower_of
from relax.backends.megatron.blocks.pieces import Piece
from relax.backends.megatron.mapping import Local
from relax.backends.score_head import SCORE, new_score_head
from relax.backends.sizes import GATHERED_VALUES
from relax.backends.skeleton import disk_layout
from relax.backends.stored_layout import StoredLayout
from relax.backends.sync.contents import stored_tensors
from relax.backends.tensor_files import EMBEDDING, HEAD, INDEX, TensorFiles, by_expert, text_name
from relax.config.settings import Settings
from relax.errors import UsageError

SHARD_BYTES = 2 << 30

Contribution: TypeAlias = Callable[[Local], torch.Tensor | None]
"""What this rank adds to an export, in the parameter's shape, with zeros for the elements that other ranks own."""


@dataclass(frozen=True, eq=False)
class HFTensor:
    """One parameter or stored buffer of the transformers model."""

    name: str
    shape: tuple[int, ...]
    stored: dict[str, tuple[Any, ...]]
    """The names that pieces know it by, each with its index in this one."""
    is_buffer: bool = False
    """It stays in fp32, and is not trained."""
    is_carried: bool = False
    """It is in a tower that the job never runs, so no rank holds it. It is read from the model's folder."""
    is_frozen: bool = False
    layout: StoredLayout | None = None

    def slices(self) -> list[slice | None]:
        """A stack of experts is gathered a few at a time, since it may not fit a GPU. Any other tensor is one part."""
        if len(self.shape) < 3 or not self.name.rpartition(".")[0].endswith(".experts") or self.is_carried:
            return [None]
        count, step = self.shape[0], max(GATHERED_VALUES // math.prod(self.shape[1:]), 1)
        return [slice(first, min(first + step, count)) for first in range(0, count, step)]

    def on_disk(self, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.layout:
            return self.layout.of(self.name, tensor)
        return {name: tensor[index] for name, index in self.stored.items()}


def hf_tensors(skeleton: Any, settings: Settings) -> list[HFTensor]:
    tensors, layout = [], disk_layout(skeleton.config)
    for name, tensor in stored_tensors(skeleton):
        shape, is_buffer = tuple(tensor.shape), not isinstance(tensor, torch.nn.Parameter)
        stored = ((layout.splits_experts or layout.transposes_experts) and by_expert(name, shape)) or {name: ()}
        is_carried = bool(tower_of(name)) and not settings.may_have_media
        tensors.append(HFTensor(name, shape, stored, is_buffer, is_carried, is_frozen(name, settings), layout))
    return tensors


class Weights:
    """Maps local parameters to the Hugging Face tensors that they are shards of."""

    def __init__(
        self, local: list[Local], tensors: list[HFTensor], device: torch.device, source: TensorFiles | None = None
    ) -> None:
        """`source` has the tensors that are carried."""
        self.local, self.tensors, self._device, self._source = local, tensors, device, source
        self._locations = {text_name(name): (each, index) for each in tensors for name, index in each.stored.items()}
        self._own_pieces: dict[HFTensor, list[tuple[Local, Piece]]] = defaultdict(list)
        for one in local:
            for piece in [] if one.is_duplicate else one.source.pieces:
                self._own_pieces[self._locations[piece.name][0]].append((one, piece))

    def trained(self) -> Weights:
        """The part that has an optimizer state."""
        tensors = [each for each in self.tensors if not (each.is_buffer or each.is_carried or each.is_frozen)]
        return Weights([one for one in self.local if one.parameter.requires_grad], tensors, self._device)

    def check(self, files: TensorFiles, hf_config: Any) -> None:
        """Collective. Refuses a tensor that would be ignored: of the checkpoint, or of the transformers model."""
        used = [*self._locations, *(each.name for each in self.tensors), HEAD, *carried_tensors(files, hf_config)]
        if unused := [name for name in files.unused(used) if not name.endswith("rotary_emb.inv_freq")]:
            more = f", and {len(unused) - 1} more," * (len(unused) > 1)
            raise UsageError(f"{files.folder} has the tensor {unused[0]}{more} for which its config.json has no place.")
        mine = {piece.name for local in self.local for piece in local.source.pieces}
        holders = torch.tensor([name in mine for name in self._locations], dtype=torch.int32, device=self._device)
        dist.all_reduce(holders)
        for (name, (tensor, _)), count in zip(self._locations.items(), holders.tolist(), strict=True):
            if tensor.is_carried:
                files.read(name, tensor.shape, (slice(0),))
            elif not count:
                raise UsageError(
                    f"transformers' model of {files.folder} has the tensor {name}, and Megatron's has not."
                )

    def read(self, files: TensorFiles, seed: int = 0) -> Iterator[tuple[Local, torch.Tensor]]:
        """The value of each local parameter, in fp32 on the host. A rank reads only its own blocks."""
        # Of two tied tensors, the checkpoint may hold only the head.
        only_head = HEAD not in self._locations and HEAD in files and EMBEDDING not in files
        for local in self.local:
            value = torch.zeros(local.parameter.shape, dtype=torch.float32)
            for piece in local.source.pieces:
                tensor, index = self._locations[piece.name]
                if piece.name == SCORE and SCORE not in files:
                    block = new_score_head(tensor.shape[1], seed)
                else:
                    name = HEAD if piece.name == EMBEDDING and only_head else piece.name
                    block = files.read(name, torch.empty(tensor.shape, device="meta")[index].shape, piece.block)
                target = piece.view(value)
                target.copy_(block.reshape(target.shape))
            yield local, value

    def gather(
        self, whole: HFTensor, contribution: Contribution, dtype: torch.dtype, experts: slice | None = None
    ) -> torch.Tensor:
        """Collective. Each element has one owner and is zero elsewhere, so a sum of the bits joins them exactly.

        `experts` takes only a part of a stack.
        """
        if whole.is_carried:
            assert self._source
            return self._source.read(whole.name, whole.shape).to(self._device, dtype)
        shape = (experts.stop - experts.start, *whole.shape[1:]) if experts else whole.shape
        count, dtype = math.prod(shape), torch.float32 if whole.is_buffer else dtype
        words = torch.zeros(math.ceil(count * dtype.itemsize / 4), dtype=torch.int32, device=self._device)
        tensor = words.view(dtype)[:count].view(shape)
        for local, piece in self._own_pieces[whole]:
            index, block = self._locations[piece.name][1], piece.block
            if experts:
                # The expert's number comes first: in the index if each matrix has a name, and otherwise in the block.
                if (place := _within(index or block, experts)) is None:
                    continue
                index, block = (place, block) if index else ((), place)
            if (value := contribution(local)) is not None:
                target = tensor[index][block]
                target.copy_(piece.view(value).reshape(target.shape))
        if dist.get_world_size() > 1:
            dist.all_reduce(words)
        return tensor

    def matrices(
        self, whole: HFTensor, contribution: Contribution, dtype: torch.dtype
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Collective. The tensor, or each of its experts' matrices if those have names of their own."""
        if whole.name in whole.stored:
            yield whole.name, self.gather(whole, contribution, dtype)
            return
        for experts in whole.slices():
            tensor = self.gather(whole, contribution, dtype, experts)
            for name, index in whole.stored.items():
                if place := _within(index, experts) if experts else index:
                    yield name, tensor[place]

    def _to_host(self, whole: HFTensor, contribution: Contribution, dtype: torch.dtype, keep: bool) -> torch.Tensor:
        """Collective. A rank that does not `keep` the tensor gets one without memory."""
        dtype = torch.float32 if whole.is_buffer else dtype
        joined = torch.empty(whole.shape, dtype=dtype, device="cpu" if keep else "meta")
        for experts in whole.slices():
            joined[experts or ...].copy_(self.gather(whole, contribution, dtype, experts))
        return joined

    def write(self, folder: Path, contribution: Contribution, dtype: torch.dtype, file: str | None = None) -> None:
        """Collective. The ranks take the shards in turn and write at the same time, each holding only one.

        With the name of a `file`, everything goes into that one.
        """
        shards = [self.tensors] if file else self._shards(dtype)
        names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
        names = names if len(shards) > 1 else [file or "model.safetensors"]
        rank, ranks = dist.get_rank(), dist.get_world_size()
        for first in range(0, len(shards), ranks):
            held: dict[str, torch.Tensor] = {}
            for writer, shard in enumerate(shards[first : first + ranks]):
                for whole in shard:
                    tensor = self._to_host(whole, contribution, dtype, keep=writer == rank)
                    if writer == rank:
                        held |= {name: part.contiguous() for name, part in whole.on_disk(tensor).items()}
            with writing_together(folder):
                if held:
                    folder.mkdir(parents=True, exist_ok=True)
                    save_file(held, folder / names[first + rank], metadata={"format": "pt"})
        if len(shards) > 1:
            size = sum(math.prod(whole.shape) for whole in self.tensors) * dtype.itemsize
            files = {whole: file for file, shard in zip(names, shards, strict=True) for whole in shard}
            places = {name: files[w] for w in files for name in w.on_disk(torch.empty(w.shape, device="meta"))}
            index = {"metadata": {"total_size": size}, "weight_map": places}
            with writing_together(folder):
                if rank == 0:
                    (folder / INDEX).write_text(json.dumps(index, indent=2))

    def _shards(self, dtype: torch.dtype) -> list[list[HFTensor]]:
        shards: list[list[HFTensor]] = []
        used = 0
        for whole in self.tensors:
            size = math.prod(whole.shape) * dtype.itemsize
            if not shards or used + size > SHARD_BYTES:
                shards.append([])
                used = 0
            shards[-1].append(whole)
            used += size
        return shards


def _within(index: tuple[Any, ...], experts: slice) -> tuple[Any, ...] | None:
    """An index into a stack as one into its part, or None if it lies outside that."""
    return (index[0] - experts.start, *index[1:]) if experts.start <= index[0] < experts.stop else None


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
