"""The run that is being explained, opened for reading: its settings, its checkpoints and its model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from relax.backends import models, sizes
from relax.checkpoint.scores import LOSS_CODE
from relax.checkpoint.store import CheckpointStore
from relax.config.flags import settings_from
from relax.config.section import flag
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.explain.trust import refuse_foreign_code
from relax.importing import GIVEN
from relax.masking import without_hidden
from relax.record import Run, layout


def open_run(run_dir: Path) -> Run:
    run = Run.open(run_dir)
    if not (layout.read_manifest(run.path) and run.settings.get("hf_checkpoint")):
        raise UsageError(
            f"{run.path} does not say which model it trained, so no experiment is possible. This needs a run of "
            f"`relax train` with its {layout.MANIFEST}. `relax doctor` judges any run by its metrics."
        )
    return run


def recorded_settings(values: dict[str, Any]) -> Settings:
    """Settings that this version does not have are left out, as are the secrets."""
    return settings_from({name: v for name, v in without_hidden(values).items() if name in Settings.model_fields}, None)


def usable_settings(
    values: dict[str, Any], changes: dict[str, Any], evidence: Path | None, others: tuple[str, ...] = ()
) -> Settings:
    """The recorded settings with the user's changes. The code that they name is refused if `evidence` is a copy."""
    kept = {name: value for name, value in values.items() if name not in changes}
    for name in LOSS_CODE:
        if str(kept.get(name)).startswith(GIVEN):
            raise UsageError(
                f"{flag(name)} was a Python object that only the run's call of relax.train had. Put it in a file, and "
                f"pass --set {name}=FILE.py:NAME."
            )
    if evidence:
        refuse_foreign_code(evidence, kept, others)
    return recorded_settings(kept | changes)


def require_model(name: str, which: str) -> None:
    try:
        models.model_folder(name)
    except UsageError as error:
        raise UsageError(
            f"{error} This needs {which}. If it has moved, or its path is relative to another directory, pass "
            "--set hf_checkpoint=FOLDER."
        ) from None


@dataclass(frozen=True)
class Subject:
    run: Run
    settings: Settings

    @property
    def path(self) -> Path:
        return self.run.path

    @property
    def dtype(self) -> str:
        """What the run's trainer computed in."""
        started = [event for event in self.run.events() if event.get("kind") == "trainer_started"]
        return started[-1].get("dtype", "float32") if started else self.settings.dtype_on("cpu")

    def checkpoints(self) -> dict[int, Path]:
        """By step, newest first. Checkpoint N holds the weights of version N, which step N + 1 begins with."""
        return CheckpointStore(self.path).folders()

    def config(self) -> Any:
        """The model's config. Raises UsageError if the model is not on this machine."""
        return models.load_config(self.settings.hf_checkpoint, self.settings.trust_remote_code)

    def refuse_too_large(self, bytes_per_parameter: float, device: str = "cpu") -> None:
        """Call it before loading anything. `bytes_per_parameter` is for all copies of the model together."""
        count = sizes.parameters_with_towers(self.config())
        if (needed := count * bytes_per_parameter) > (free := free_bytes(device)):
            raise UsageError(
                f"the model is too large for this machine: with {count / 1e9:.3g} billion parameters, the experiment "
                f"needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free. Run the same "
                f"command on a machine that has that much, and that can read {self.path} and the model."
            )


def free_bytes(device: str) -> int:
    """A container's limit counts too."""
    if device != "cpu":
        import torch

        return torch.cuda.mem_get_info(device)[0]
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return min(psutil.virtual_memory().available, int(text) if text.isdecimal() else 1 << 62)
