"""Where a run resumes from, and what it keeps from its start whatever the defaults have become since."""

import contextlib
from pathlib import Path

from relax.checkpoint.export import find_checkpoint
from relax.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore
from relax.config.settings import Settings
from relax.data.records import VERSION
from relax.errors import UsageError
from relax.record.layout import read_manifest

ON_SAVED_BATCHES = "on_saved_batches"
"""Marks the state of a checkpoint that has no position in the data."""


def _loaded(settings: Settings, run_dir: Path) -> Path | None:
    """The folder of --load, unless that is the run's own directory, which run scripts name before it exists."""
    load = Path(settings.load or run_dir).expanduser().resolve()
    load = load.parent if load.name == "checkpoints" and any(load.glob("step-*")) else load
    return None if load == run_dir.resolve() else load


def refuse_ignored_load(settings: Settings, run_dir: Path) -> None:
    """The run's own checkpoints come before --load."""
    load, own = _loaded(settings, run_dir), list(CheckpointStore(run_dir).folders().values())
    if load and not own and not ((load / MANIFEST).exists() or CheckpointStore(load).folders()):
        problem = "holds no checkpoint" if load.is_dir() else "does not exist"
        raise UsageError(f"--load {settings.load} {problem}. It takes a run directory, or one of its checkpoints.")
    if load in [folder.resolve() for folder in own[1:]]:
        raise UsageError(
            f"--load {settings.load} is older than {own[0]}, which this run would resume from. To go back, give a new "
            "--run-dir."
        )


def checkpoint_to_resume(settings: Settings, run_dir: Path) -> Checkpoint | None:
    load = _loaded(settings, run_dir)
    return CheckpointStore(run_dir).latest() or (find_checkpoint(load) if load else None)


def as_set_up(settings: Settings, run_dir: Path) -> tuple[Settings, int]:
    """Restores a resumed run's choice of chat template. Also returns the version of its data reader."""
    load = _loaded(settings, run_dir) or run_dir
    for saved in (*CheckpointStore(run_dir).folders().values(), load, *CheckpointStore(load).folders().values()):
        with contextlib.suppress(ValueError):  # Choosing the checkpoint reports any damage.
            state = Checkpoint.read(saved).state
            if state.get(ON_SAVED_BATCHES):
                break
            cursor = state["supply"]["stream"] if state["supply"] else state["examples"]
            version = int(cursor["fingerprint"].split("-")[0])
            if version > VERSION:
                raise UsageError(f"{saved} read its data by version {version}, which needs a newer Relax.")
            if settings.apply_chat_template is None:
                recorded = (read_manifest(saved.parent.parent) or {}).get("settings") or {}
                applied = recorded.get("apply_chat_template", False if version == 1 else None)
                settings = settings.replace(apply_chat_template=applied)
            return settings, version
    return settings, VERSION
