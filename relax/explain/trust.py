"""Keeps a run that someone sent from running code. Its settings may name any function, program or server."""

from pathlib import Path
from typing import Any

from relax.checkpoint.origin import is_original
from relax.checkpoint.scores import LOSS_CODE
from relax.config.section import flag
from relax.errors import UsageError
from relax.importing import is_path
from relax.record.text import one_line

ENGINE_CODE = ("sglang_python", "sglang_args", "sglang_urls")


def refuse_foreign_code(evidence: Path, settings: dict[str, Any], others: tuple[str, ...] = ()) -> None:
    """A run that wrote the folder `evidence` in this very place is trusted. `others` are further settings to refuse."""
    names = [name for name in LOSS_CODE if is_path(str(settings.get(name)))]
    names += [name for name in ("trust_remote_code", *others) if settings.get(name)]
    if names and not is_original(evidence):
        named = ", ".join(f"{flag(name)} {one_line(str(settings[name]))}" for name in names)
        raise UsageError(
            f"{evidence} is a copy, and explaining it would use the code or the servers that its run names: {named}. "
            "If you trust the run, pass --trust-code."
        )
