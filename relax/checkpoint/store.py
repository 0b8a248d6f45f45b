"""A run's checkpoints on disk.

A checkpoint is written under a hidden name, synced to disk, and then renamed. So a folder named `step-N` was
complete when it was created, and its manifest shows whether it is still intact.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relax.errors import UsageError

logger = logging.getLogger(__name__)

FORMAT, VERSION = "relax-checkpoint", 1
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]
    """The loop's own state."""
    score: float | None
    """The mean held-out reward, if this step was evaluated."""
    files: dict[str, list[int]]
    """The size and CRC-32 of each file."""

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        """Raises ValueError if the manifest is damaged."""
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] == FORMAT and manifest["version"] > VERSION:
                raise UsageError(f"{folder} has format version {manifest['version']}, which needs a newer Relax.")
            if manifest.pop("crc32") == _checksum_of(manifest):
                return cls(folder, manifest["step"], manifest["state"], manifest["score"], manifest["files"])
        except (OSError, ValueError, KeyError, TypeError):
            pass
        raise ValueError(f"its {MANIFEST} is missing or altered")

    def verify(self, under: str = "") -> None:
        """Raises ValueError unless the files, or those of one subfolder, are as they were written."""
        for name, expected in self.files.items():
            file = self.folder / name
            if name.startswith(under) and not (file.is_file() and _size_and_crc(file) == expected):
                raise ValueError(f"its {name} is missing or altered")


def _checksum_of(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _size_and_crc(file: Path) -> list[int]:
    size = checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def step_folders(root: Path) -> dict[int, Path]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return dict(sorted(((int(name[1]), root / name[0]) for name in names if name), reverse=True))


class CheckpointStore:
    def __init__(self, run_dir: Path) -> None:
        self.root = run_dir / "checkpoints"

    def folders(self) -> dict[int, Path]:
        """The checkpoint folders by step, newest first."""
        return step_folders(self.root)

    def latest(self, under: str = "") -> Checkpoint | None:
        """The newest intact checkpoint, or None if there are none. Raises UsageError if all of them are damaged."""
        damage = []
        for folder in self.folders().values():
            try:
                checkpoint = Checkpoint.read(folder)
                checkpoint.verify(under)
            except ValueError as problem:
                damage.append(f"{folder} is damaged: {problem}.")
                continue
            for line in damage:
                logger.warning("%s Using %s instead.", line, folder.name)
            return checkpoint
        if damage:
            raise UsageError(f"no checkpoint is whole. {' '.join(damage)} Move them away to start again.")
        return None

    def staging(self) -> Path:
        """An empty folder to write the next checkpoint in."""
        self.discard_unfinished()
        folder = self.root / ".unfinished"
        folder.mkdir(parents=True)
        return folder

    def discard_unfinished(self) -> None:
        shutil.rmtree(self.root / ".unfinished", ignore_errors=True)

    def commit(self, staged: Path, step: int, state: dict[str, Any], score: float | None = None) -> Path:
        paths = sorted(staged.rglob("*"))
        files = {path.relative_to(staged).as_posix(): _size_and_crc(path) for path in paths if path.is_file()}
        manifest = {"format": FORMAT, "version": VERSION, "step": step, "score": score, "state": state, "files": files}
        (staged / MANIFEST).write_text(json.dumps(manifest | {"crc32": _checksum_of(manifest)}))
        for path in [*paths, staged / MANIFEST, staged]:
            _fsync(path)
        folder = staged.rename(self.root / f"step-{step:06d}")
        _fsync(self.root)
        return folder

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that a resume skipped, which frees their names and keeps their contents."""
        for number, folder in self.folders().items():
            if number > step:
                aside = folder.with_name(f"damaged-{folder.name}")
                shutil.rmtree(aside, ignore_errors=True)
                folder.rename(aside)

    def prune(self, keep: int, also: Iterable[int] = ()) -> None:
        """Keeps the newest `keep` checkpoints, the steps in `also`, and the best-scoring one of each score scale."""
        folders = self.folders()
        best: dict[str | None, tuple[float, int]] = {}
        for step, folder in folders.items():
            with contextlib.suppress(ValueError):
                if (checkpoint := Checkpoint.read(folder)).score is not None:
                    scale, ranked = checkpoint.state.get("score_scale"), (checkpoint.score, step)
                    best[scale] = max(ranked, best.get(scale, ranked))
        kept = {*list(folders)[:keep], *also, *(step for _, step in best.values())}
        for step in folders.keys() - kept:
            self.discard_unfinished()
            folders[step].rename(self.root / ".unfinished")  # A partly deleted folder must not look valid.
        self.discard_unfinished()
