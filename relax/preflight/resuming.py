"""What a run that is being resumed keeps from its start, whatever the defaults have become since."""

import contextlib
from pathlib import Path

from relax.checkpoint.store import Checkpoint, CheckpointStore
from relax.config.settings import Settings
from relax.data.records import VERSION
from relax.errors import UsageError
from relax.record.layout import read_manifest


def as_set_up(settings: Settings, run_dir: Path) -> tuple[Settings, int]:
    """The settings with the run's own use of the chat template, and the version by which its rows were read."""
    for folder in (run_dir, Path(settings.load or run_dir).expanduser()):
        for saved in CheckpointStore(folder).folders().values():
            with contextlib.suppress(ValueError):  # Choosing the checkpoint reports the damage.
                state = Checkpoint.read(saved).state
                cursor = state["supply"]["stream"] if state["supply"] else state["examples"]
                return _with_its_template(
                    settings, folder, version := int(cursor["fingerprint"].split("-")[0])
                ), version
    return settings, VERSION


def _with_its_template(settings: Settings, run_dir: Path, version: int) -> Settings:
    if version > VERSION:
        raise UsageError(f"{run_dir} read its data by version {version}, which needs a newer Relax.")
    if settings.apply_chat_template is not None:
        return settings
    recorded = (read_manifest(run_dir) or {}).get("settings") or {}
    applied = recorded.get("apply_chat_template", False if version == 1 else None)
    return settings.model_copy(update={"apply_chat_template": applied})
