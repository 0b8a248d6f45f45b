"""Whether a run could write where its settings say."""

import os
from pathlib import Path

from relax.errors import UsageError


def refuse_unwritable_folder(folder: Path, opening: str) -> None:
    """The folder need not exist yet. `opening` begins the message."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"{opening}: {existing} is not a folder that you can write to.")
