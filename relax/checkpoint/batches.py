"""A batch of trajectories as one file.

The file is NumPy's .npz, a zip with checksums, and is read without pickle, so opening one runs no code. All arrays of
a dtype are joined into one member. The member `index` is JSON, and gives each array as [dtype, offset, shape].
"""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relax.errors import RelaxError, UsageError
from relax.media import Audio, Item, Media, Video
from relax.sample import Batch, Trajectory

FORMAT, VERSION = "relax-batch", 1
_SCALARS: dict[str, Callable[[Any], Any]] = {
    "reward": float,
    "group": int,
    "on_policy_from": int,
    "sample": lambda index: None if index is None else int(index),
    "is_example": bool,
    "prompt_id": int,
    "bound": bool,
}
_MEDIA = ("images", "videos", "audios")


class _Packer:
    def __init__(self) -> None:
        self.arrays: dict[str, list[NDArray[Any]]] = {}
        self._sizes: dict[str, int] = {}
        self.items: dict[Item, int] = {}
        """The samples of a prompt share its media, which are stored once."""

    def array(self, values: Any) -> list[Any]:
        values = np.asarray(values)
        offset = self._sizes.get(dtype := values.dtype.name, 0)
        self._sizes[dtype] = offset + values.size
        self.arrays.setdefault(dtype, []).append(values.reshape(-1))
        return [dtype, offset, values.shape]

    def item(self, item: Item) -> dict[str, Any]:
        if isinstance(item, bytes):
            return {"image": self.array(np.frombuffer(item, np.uint8))}
        if isinstance(item, Audio):
            return {"samples": self.array(item.samples), "rate": item.rate}
        sound = item.sound and self.item(item.sound)
        return {"frames": self.array(item.frames), "interval": item.interval, "sound": sound}

    def trajectory(self, t: Trajectory) -> dict[str, Any]:
        return {
            "tokens": self.array(t.tokens),
            "targets": self.array(t.targets),
            "fields": {name: self.array(values) for name, values in t.fields.items()},
            "routed_experts": None if t.routed_experts is None else self.array(t.routed_experts),
            **{name: plain(getattr(t, name)) for name, plain in _SCALARS.items()},
            **{kind: [self.items.setdefault(item, len(self.items)) for item in getattr(t, kind)] for kind in _MEDIA},
        }


class _Unpacker:
    def __init__(self, arrays: dict[str, NDArray[Any]], items: list[dict[str, Any]]) -> None:
        self._arrays = arrays
        self._items = list(map(self.item, items))

    def array(self, entry: list[Any]) -> NDArray[Any]:
        dtype, offset, shape = entry
        return self._arrays[dtype][offset : offset + math.prod(shape)].reshape(shape)

    def item(self, entry: dict[str, Any]) -> Any:
        if "image" in entry:
            return self.array(entry["image"]).tobytes()
        if "samples" in entry:
            return Audio(self.array(entry["samples"]), entry["rate"])
        return Video(self.array(entry["frames"]), entry["interval"], entry["sound"] and self.item(entry["sound"]))

    def trajectory(self, entry: dict[str, Any]) -> Trajectory:
        t = Trajectory(
            self.array(entry["tokens"]),
            self.array(entry["targets"]),
            {name: self.array(values) for name, values in entry["fields"].items()},
            entry["routed_experts"] and self.array(entry["routed_experts"]),
            **{name: plain(entry[name]) for name, plain in _SCALARS.items()},
            **{kind: tuple(self._items[number] for number in entry[kind]) for kind in _MEDIA},  # type: ignore[arg-type]
        )
        if t.tokens.ndim != 1 or t.targets.ndim != 1 or ((t.targets < 1) | (t.targets >= len(t.tokens))).any():
            raise ValueError("a trajectory's targets are not among its tokens")
        if any(values.shape != t.targets.shape for values in t.fields.values()):
            raise ValueError("a trajectory's fields do not have one value for each target")
        return t


def batch_bytes(batch: Batch) -> int:
    """The size of the batch's arrays and media, which is nearly all of its file."""
    arrays = (each for t in batch for each in (t.tokens, t.targets, t.routed_experts, *t.fields.values()))
    media = Media(*(tuple({item for t in batch for item in getattr(t, kind)}) for kind in _MEDIA))
    return sum(each.nbytes for each in arrays if each is not None) + media.nbytes


def write_batch(path: Path, batch: Batch, *, sync: bool = True) -> None:
    """A reader sees the earlier file or the whole new one. Makes the folder, and raises RelaxError if it cannot.

    Without `sync` it does not wait for the disk, and a loss of power may damage the file.
    """
    packer, draft = _Packer(), path.with_name(f".{path.name}.draft")
    index = {"format": FORMAT, "version": VERSION, "trajectories": list(map(packer.trajectory, batch))}
    index["media"] = list(map(packer.item, packer.items))
    members: dict[str, Any] = {dtype: np.concatenate(arrays) for dtype, arrays in packer.arrays.items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                np.savez(file, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **members)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise RelaxError(f"cannot write {path}: {error.strerror or error}.") from None


def read_batch(path: Path) -> Batch:
    """Raises UsageError for a file that is missing, damaged, or of another kind."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is cut short, or is another kind of file")
            file.seek(0)
            with np.load(file, allow_pickle=False) as members:
                arrays = dict(members)
        index = json.loads(arrays["index"].tobytes()) if "index" in arrays else {}
        if index.get("format") != FORMAT:
            raise UsageError(f"{path} is not a batch that Relax wrote: it does not name the format {FORMAT!r}.")
        if index["version"] > VERSION:
            raise UsageError(f"{path} has format version {index['version']}, which needs a newer Relax.")
        return list(map(_Unpacker(arrays, index["media"]).trajectory, index["trajectories"]))
    except OSError as error:
        raise UsageError(f"cannot read the batch {path}: {error.strerror or error}.") from None
    except (ValueError, zipfile.BadZipFile, zlib.error, EOFError, MemoryError, RuntimeError) as error:
        raise UsageError(f"the batch {path} is damaged: {str(error).rstrip('.')}.") from None
    except (LookupError, TypeError, AttributeError):
        raise UsageError(f"the batch {path} is damaged: its index does not describe its arrays.") from None
