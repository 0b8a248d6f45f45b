"""The fall-back: each bucket is a safetensors file in a folder that every node sees."""

import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from relax.backends.sync.receiver import Receiver
from relax.backends.sync.transport import Entry, Transport, WeightBucket
from relax.errors import RelaxError

_PREFIX = "weights-in-transit-"
_FILE = "model.safetensors"


@dataclass(frozen=True)
class DiskBucket(WeightBucket):
    folder: str

    def fetch(self, device: torch.device, rank: int) -> torch.Tensor:
        path = Path(self.folder, _FILE)
        if not path.exists():
            raise RelaxError(f"An engine cannot see {path}. --weight-sync disk needs a --run-dir that all nodes share.")
        buffer = torch.empty(self.nbytes, dtype=torch.uint8)
        with safe_open(path, "pt") as file:
            for entry in self.entries:
                entry.within(buffer).copy_(file.get_tensor(entry.name))
        return buffer


class DiskTransport(Transport):
    def __init__(self, receivers: list[Receiver], scratch: Path) -> None:
        super().__init__()
        self._engines = len(receivers)
        self._scratch = scratch.absolute()
        self.description = f"files in {self._scratch}"
        self._sweep()  # A killed run may have left a bucket.

    def dispatch(self, slot: int, entries: tuple[Entry, ...]) -> list[WeightBucket]:
        # Never the same name twice, or a network file system could answer from its cache.
        folder = self._scratch / f"{_PREFIX}{uuid.uuid4().hex}"
        tensors = {entry.name: entry.within(self.buffers[slot]) for entry in entries}
        try:
            folder.mkdir(parents=True)
            save_file(tensors, folder / _FILE, metadata={"format": "pt"})
        except (OSError, SafetensorError) as error:
            raise RelaxError(f"Cannot write weights for the engines to {folder}: {error}") from None
        return [DiskBucket(entries, str(folder))] * self._engines

    def settle(self) -> None:
        self._sweep()

    def close(self) -> None:
        super().close()
        self._sweep()

    def _sweep(self) -> None:
        for folder in self._scratch.glob(f"{_PREFIX}*"):
            shutil.rmtree(folder, ignore_errors=True)
