"""Finds the weights to export, and a safe place to write them."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from relax.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore
from relax.errors import RelaxError, UsageError


def find_checkpoint(path: Path, under: str = "") -> Checkpoint:
    """A run directory's latest checkpoint, or the one in this folder, with its files verified."""
    if (path / MANIFEST).exists():
        try:
            checkpoint = Checkpoint.read(path)
            checkpoint.verify(under)
        except ValueError as problem:
            raise UsageError(f"{path} is damaged: {problem}.") from None
        return checkpoint
    if latest := CheckpointStore(path).latest(under):
        return latest
    raise UsageError(f"{path} holds no checkpoint." if path.is_dir() else f"the run directory {path} does not exist.")


def find_weights(path: Path) -> Checkpoint:
    return find_checkpoint(path, "model/")


def is_occupied(target: Path) -> bool:
    return os.path.exists(target) and (not target.is_dir() or any(target.iterdir()))  # noqa: PTH110 (it never raises)


def refuse_unwritable(target: Path) -> None:
    """Tries a write, since permissions do not reveal a read-only file system or a name that is too long."""
    if is_occupied(target):
        raise UsageError(f"{target} already exists and is not an empty folder. Choose another, or remove it.")
    real = Path(os.path.realpath(target))
    existing = next(path for path in (real, *real.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=existing) as scratch:
            (scratch / real.relative_to(existing)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}, in {existing}.") from None


@contextlib.contextmanager
def whole_or_nothing(target: Path) -> Iterator[Path]:
    """Yields an empty temporary folder, and moves its files to `target` if the block succeeds."""
    refuse_unwritable(target)
    real = Path(os.path.realpath(target))
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        # A folder that exists may be a mount point, which cannot be replaced.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=real if real.exists() else real.parent) as scratch:
            (folder := Path(scratch) / "model").mkdir()
            mode = folder.stat().st_mode  # Follows the umask. safetensors would let only the owner read.
            yield folder
            for path in (folder, *folder.rglob("*")):
                path.chmod(mode & (0o7777 if path.is_dir() else 0o666))
            for path in list(folder.iterdir()) if real.exists() else [folder]:
                path.replace(real / path.relative_to(folder))
    except OSError as error:
        raise RelaxError(f"cannot write {target}: {error}") from None
