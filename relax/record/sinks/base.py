"""The base class of metric sinks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar


@dataclass(frozen=True)
class RunInfo:
    run_dir: Path
    id: str
    """32 hexadecimal digits, the same after a resume."""
    settings: Mapping[str, Any]
    """The run's settings, with secrets masked."""
    resume_step: int | None


class Sink:
    """An additional destination for a run's metrics. Its methods run in their own thread, and may block or raise."""

    own_process: ClassVar[bool] = False
    """Run in a child process instead. The sink must then be picklable, and its class importable."""

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Sink") or "Sink"

    def open(self, run: RunInfo) -> str | None:
        """Called once, before the rest. It may return where the metrics can be seen, for the log."""
        return None

    def write(self, step: int, metrics: Mapping[str, float], timestamp: float) -> None:
        """Called for each `log_step`, so possibly twice for a step. A list arrives as `name.0`, `name.1` and so on."""
        raise NotImplementedError

    def rewind(self, step: int) -> None:
        """The run went back to `step`, and the later ones will come again."""

    def close(self, status: str) -> None:
        """Called once, if `open` succeeded."""
