"""What a run records, and which trackers get its metrics."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, field_validator

from relax.config.section import Section


class RecordingSettings(Section):
    """Recording and tracking"""

    record_samples: NonNegativeInt | Literal["all"] = 2
    """How many of each step's best, of its worst and of its other samples to record; or all."""
    keep_bad_steps: NonNegativeInt = 3
    """How many steps whose gradient spiked or was not finite to keep for `relax explain`. The worst are kept."""
    bad_steps_max_gb: PositiveFloat = 20.0
    """The most disk space for those. If a step's weights do not fit, only its batch is kept."""
    print_metrics: bool = False
    """Also print every metric to stdout, as JSON lines."""
    use_tensorboard: bool = False
    """Write TensorBoard event files."""
    tensorboard_dir: str | None = None
    """Where they go. Default: $TENSORBOARD_DIR, else tensorboard/ in the run directory."""
    use_wandb: bool = False
    """Send metrics to Weights & Biases. The key comes from WANDB_API_KEY or `wandb login`."""
    wandb_project: str | None = None
    """Default: --tb-project-name."""
    wandb_group: str | None = None
    """The W&B group of this run."""
    wandb_team: str | None = None
    """The W&B team or user that owns the project."""
    wandb_mode: Literal["online", "offline", "disabled"] | None = None
    """offline keeps the data for a later `wandb sync`. Default: $WANDB_MODE, else online."""
    use_mlflow: bool = False
    """Send metrics to MLflow."""
    mlflow_tracking_uri: str | None = None
    """Default: $MLFLOW_TRACKING_URI, else trackers/mlruns in the run directory."""
    use_comet: bool = False
    """Send metrics to Comet. The key comes from COMET_API_KEY or `comet login`."""
    use_clearml: bool = False
    """Send metrics to ClearML, as set up by `clearml-init`."""
    tb_project_name: str | None = None
    """The project, in every tracker. Default: the tracker's own variable, else relax."""
    tb_experiment_name: str | None = None
    """The run's name, in every tracker. Default: the run directory's name."""

    @field_validator("record_samples", mode="before")
    @classmethod
    def _a_count_or_all(cls, value: Any) -> Any:
        if value != "all" and not str(value).isdecimal():
            raise ValueError(f"--record-samples takes a count or 'all', not {value!r}.")
        return value
