"""Where metrics go besides the run directory."""

import importlib.util
import os

from relax.config.recording import RecordingSettings
from relax.config.section import flag
from relax.errors import UsageError
from relax.record.sinks.base import RunInfo, Sink
from relax.record.sinks.local import StdoutSink, TensorBoardSink
from relax.record.sinks.trackers import ClearmlSink, CometSink, MlflowSink, WandbSink

__all__ = [
    "ClearmlSink",
    "CometSink",
    "MlflowSink",
    "RunInfo",
    "Sink",
    "StdoutSink",
    "TensorBoardSink",
    "WandbSink",
    "check_sinks",
    "sinks_for",
]

# Maps each extra to the module that it installs. Its setting is use_<extra>.
_MODULES = {
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "comet": "comet_ml",
    "clearml": "clearml",
}


def check_sinks(settings: RecordingSettings) -> None:
    """Raises `UsageError`, with the command that installs it, if a sink that is asked for lacks its client."""
    missing = [extra for extra in _MODULES if getattr(settings, f"use_{extra}") and not _installed(_MODULES[extra])]
    if missing:
        flags = " and ".join(flag(f"use_{extra}") for extra in missing)
        raise UsageError(f"the client for {flags} is not installed. Run: pip install 'relax-rl[{','.join(missing)}]'")


def _installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None  # A folder of logs named wandb/ is found too, with no origin.


def sinks_for(settings: RecordingSettings) -> list[Sink]:
    project, name = settings.tb_project_name, settings.tb_experiment_name
    sinks: list[Sink] = []
    if settings.print_metrics:
        sinks.append(StdoutSink())
    if settings.use_tensorboard:
        root = settings.tensorboard_dir or os.environ.get("TENSORBOARD_DIR")
        sinks.append(TensorBoardSink(root))
    if settings.use_wandb:
        group, team, mode = settings.wandb_group, settings.wandb_team, settings.wandb_mode
        sinks.append(WandbSink(settings.wandb_project or project, name, group=group, team=team, mode=mode))
    if settings.use_mlflow:
        sinks.append(MlflowSink(project, name, tracking_uri=settings.mlflow_tracking_uri))
    if settings.use_comet:
        sinks.append(CometSink(project, name))
    if settings.use_clearml:
        sinks.append(ClearmlSink(project, name))
    return sinks
