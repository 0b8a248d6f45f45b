"""The bad steps that a run keeps for `relax explain`. Each is a folder with one update's batch and weights."""

import math
import shutil
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError

from relax.checkpoint.batches import write_batch
from relax.checkpoint.origin import make_marked
from relax.checkpoint.store import step_folders
from relax.errors import UsageError
from relax.sample import Batch

FOLDER, MANIFEST, BATCH = "bad_steps", "bad_step.json", "batch.npz"
# A checkpoint takes up to six times the weights' bytes, and the next one must still fit on the disk.
FREE_SPACE_FACTOR = 8

Fault: TypeAlias = Literal["not_finite", "spike", "diverged"]
Role: TypeAlias = Literal["policy", "critic"]


class BadStep(BaseModel):
    """The worst update of a step."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    version: Literal[1] = 1
    step: int
    fault: Fault
    """`diverged`: the update changed the weights by more than their own size, or left some not finite."""
    role: Role
    update: int
    """Among this model's updates in the step, from 1."""
    grad_norm: float
    usual_norm: float | None
    spike_norm: float | None
    """A gradient of this norm counts as a spike."""
    weight_update_ratio: float | None = None
    lr: float
    kl_scale: float
    dtype: Literal["float32", "bfloat16"]
    trainer: str
    """Where it ran, in words."""
    applied_before: int
    """How many of the step's earlier updates changed this model's weights."""
    applied_since: int = 0
    """The same for this update and the later ones."""
    kept: Literal["nothing", "batch", "weights_before", "weights_after"] = "nothing"
    """Weights are kept with the batch. Those from before the update are the ones that gave its gradient."""
    settings: dict[str, Any] = {}
    fingerprints: dict[str, str] = {}
    """Of the user's code and of the model, by setting."""
    rows: dict[int, tuple[int, str]] = {}
    """Each group's row of the data, and its source."""
    examples: int = 0
    """How many rows of examples the step had. Their groups are numbered from minus this."""
    masked_samples: int = 0
    """How many trajectories held a secret, whose tokens were replaced."""

    @property
    def severity(self) -> tuple[float, int]:
        """A spike counts by its height, and below all else. Of two equal faults, the earlier may be the cause."""
        return self.grad_norm / (self.usual_norm or 1) if self.fault == "spike" else math.inf, -self.step

    def symptom(self) -> str:
        if self.fault == "spike":
            return f"the {self.role}'s gradient norm spiked to {self.grad_norm:.3g}, from a usual {self.usual_norm:.3g}"
        if self.fault == "diverged":
            return f"an update changed the {self.role}'s weights by more than their own size"
        return f"the {self.role}'s gradient was not finite"


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class BadStepStore:
    """The trainer writes the weights into `staged`. The controller then adds the rest, and renames the folder."""

    def __init__(self, run_dir: Path) -> None:
        self.root = run_dir / FOLDER
        self.staged = self.root / ".unfinished"

    def folders(self) -> dict[int, Path]:
        return step_folders(self.root)

    def read(self, step: int) -> BadStep:
        file = self.folders()[step] / MANIFEST
        try:
            return BadStep.model_validate_json(file.read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}.") from None
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("version",):
                raise UsageError(f"{file} has format version {first['input']}, which needs a newer Relax.") from None
            raise UsageError(f"{file} is damaged: {': '.join([*map(str, first['loc']), first['msg']])}.") from None

    def severities(self) -> dict[int, tuple[float, int]]:
        """By step, the worst first and the damaged last."""
        found = {}
        for step in self.folders():
            try:
                found[step] = self.read(step).severity
            except UsageError:
                found[step] = 0.0, -step
        return dict(sorted(found.items(), key=lambda item: item[1], reverse=True))

    def make_room(self, bad: BadStep, batch: int, weights: int, count: int, limit: float) -> tuple[bool, bool]:
        """Whether a batch, and weights, of so many bytes may be kept. Milder steps give way, their weights first."""
        folders, severities = self.folders(), self.severities()
        worse = [folders[step] for step, severity in severities.items() if severity > bad.severity]
        milder = [folders[step] for step, severity in severities.items() if severity <= bad.severity]
        room = limit - sum(map(_bytes_in, worse)) - batch
        if len(worse) >= count or room < 0:
            return False, False
        self.discard_unfinished()
        make_marked(self.staged)
        with_weights = weights <= min(room, shutil.disk_usage(self.root).free / FREE_SPACE_FACTOR)
        room -= weights * with_weights
        for place, folder in enumerate(milder, len(worse) + 1):
            if _bytes_in(folder) > room:
                shutil.rmtree(folder / "model", ignore_errors=True)
            if place >= count or _bytes_in(folder) > room:
                shutil.rmtree(folder)
            room -= _bytes_in(folder)
        return True, with_weights

    def commit(self, bad: BadStep, batch: Batch) -> None:
        write_batch(self.staged / BATCH, batch)
        (self.staged / MANIFEST).write_text(bad.model_dump_json(indent=2))
        self.staged.rename(self.root / f"step-{bad.step:06d}")

    def discard_unfinished(self) -> None:
        shutil.rmtree(self.staged, ignore_errors=True)

    def withdraw_after(self, step: int) -> None:
        """A resumed run trains those steps again."""
        self.discard_unfinished()
        for number, folder in self.folders().items():
            if number > step:
                shutil.rmtree(folder, ignore_errors=True)
