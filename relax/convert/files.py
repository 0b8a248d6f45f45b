"""Reads tensors from files without running any code that a pickle may contain."""

import enum
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from relax.convert.names import Weights
from relax.errors import UsageError

# The data-only classes and helpers that a distributed checkpoint's metadata is made of.
_ALLOWED_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "StorageMeta", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "collections": {"OrderedDict"},
    **dict.fromkeys(("pathlib", "pathlib._local"), frozenset(("PosixPath", "PurePosixPath"))),
}


def read_tensors(file: Path) -> Weights:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        with file.open("rb") as stream:
            zipped = stream.read(2) == b"PK"
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError:
        raise UsageError(f"{file} is damaged, or holds objects besides tensors, which could run code.") from None
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, ValueError, SafetensorError) as error:
        raise UsageError(f"cannot read the weights in {file}: {str(error).partition('. ')[0]}.") from None
    while isinstance(stored, Mapping) and (inner := next((k for k in ("model", "state_dict") if k in stored), None)):
        stored = stored[inner]
    if not isinstance(stored, Mapping) or not stored or not all(map(torch.is_tensor, stored.values())):
        raise UsageError(f"{file} does not hold tensors by name.")
    return dict(stored)


def _enum_member(kind: Any, name: str) -> enum.Enum:
    """Replaces `getattr`, which early Python 3.11 releases use to pickle an enum member."""
    if not isinstance(kind, enum.EnumType):
        raise pickle.UnpicklingError("it names builtins.getattr, which could run code")
    member: enum.Enum = kind[name]
    return member


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)


class _RestrictedReader(dcp.FileSystemReader):
    """Restricts what the metadata may unpickle. torch's own reader does not."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _RestrictedUnpickler(file).load()


def read_distributed(folder: Path) -> Weights:
    """Reads the unsharded model tensors, without optimizer state or any prefix that the trainer gave their names."""
    reader = _RestrictedReader(folder)
    try:
        entries = reader.read_metadata().state_dict_metadata
        tensors = {name: entry for name, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
        anchors = ("model.embed_tokens.weight", "tok_embeddings.weight")
        prefix = min((n.removesuffix(a) for n in tensors for a in anchors if n.endswith(a)), key=len, default="")
        own = {n: e for n, e in tensors.items() if n.startswith(prefix) and not n[len(prefix) :].startswith("optim")}
        weights = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in own.items()}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(weights, storage_reader=reader, no_dist=True)
    except (Exception, CheckpointException) as error:  # A damaged pickle can raise anything.
        reason = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise UsageError(f"cannot read the distributed checkpoint {folder}: {reason[0]}.") from None
    return {name.removeprefix(prefix): weight for name, weight in weights.items()}
