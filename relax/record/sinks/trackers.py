"""Sinks for experiment trackers. Each finds its server and credentials in its client's usual variables and files.

The clients' own capture of the command line, the environment and the console is off: those can hold secrets.
"""

import os
import re
from collections.abc import Mapping

from relax.record.sinks.base import RunInfo, Sink


class WandbSink(Sink):
    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        *,
        group: str | None = None,
        team: str | None = None,
        mode: str | None = None,
    ) -> None:
        project = project or os.environ.get("WANDB_PROJECT") or "relax"
        self._name = name or os.environ.get("WANDB_NAME")
        self._options = {"project": project, "group": group, "entity": team, "mode": mode}

    def open(self, run: RunInfo) -> None:
        import wandb

        self._run = wandb.init(
            id=run.id,
            name=self._name or run.run_dir.name,
            dir=os.environ.get("WANDB_DIR") or run.run_dir,
            config=dict(run.settings),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False, quiet=True),
            **self._options,
        )
        # W&B drops a row whose own step goes back, as ours does after a resume, so ours is an axis beside it.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, float], timestamp: float) -> None:
        self._run.log({"step": step, **metrics})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=0 if status == "finished" else 1)


class MlflowSink(Sink):
    def __init__(self, project: str | None = None, name: str | None = None, *, tracking_uri: str | None = None) -> None:
        self._project = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "relax"
        self._name = name
        self._tracking_uri = tracking_uri

    def open(self, run: RunInfo) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient(self._tracking_uri)
        known = client.get_experiment_by_name(self._project)
        experiment = known.experiment_id if known else client.create_experiment(self._project)
        if earlier := client.search_runs([experiment], f"tags.relax_id = '{run.id}'", max_results=1):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
            return  # MLflow refuses to change a parameter.
        name = self._name or run.run_dir.name
        self._id = client.create_run(experiment, tags={"relax_id": run.id}, run_name=name).info.run_id
        params = [Param(_mlflow_name(name), str(value)[:500]) for name, value in run.settings.items()]
        client.log_batch(self._id, params=params)

    def write(self, step: int, metrics: Mapping[str, float], timestamp: float) -> None:
        from mlflow.entities import Metric

        batch = [Metric(_mlflow_name(name), value, int(timestamp * 1000), step) for name, value in metrics.items()]
        self._client.log_batch(self._id, metrics=batch)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch over one name such as pass@1."""
    return re.sub(r"[^\w.\- ]", "_", name.replace("@", "_at_"))[:250]


class CometSink(Sink):
    def __init__(self, project: str | None = None, name: str | None = None) -> None:
        self._project = project or os.environ.get("COMET_PROJECT_NAME") or "relax"
        self._name = name

    def open(self, run: RunInfo) -> None:
        import comet_ml

        config = comet_ml.ExperimentConfig(
            name=self._name or run.run_dir.name,
            auto_output_logging=False,
            auto_metric_logging=False,
            auto_param_logging=False,
            parse_args=False,
            log_code=False,
            log_graph=False,
            log_env_details=False,
            log_git_metadata=False,
            log_git_patch=False,
            display_summary_level=0,
        )
        self._experiment = comet_ml.start(project_name=self._project, experiment_key=run.id, experiment_config=config)
        self._experiment.log_parameters(dict(run.settings))

    def write(self, step: int, metrics: Mapping[str, float], timestamp: float) -> None:
        self._experiment.log_metrics(dict(metrics), step=step)

    def close(self, status: str) -> None:
        self._experiment.log_other("status", status)
        self._experiment.end()


class ClearmlSink(Sink):
    def __init__(self, project: str | None = None, name: str | None = None) -> None:
        self._project = project or "relax"
        self._name = name

    def open(self, run: RunInfo) -> None:
        from clearml import Task

        self._task = Task.init(
            project_name=self._project,
            task_name=self._name or run.run_dir.name,
            reuse_last_task_id=False,
            auto_connect_arg_parser=False,
            auto_connect_frameworks={"detect_repository": False},
            auto_connect_streams=False,
            auto_resource_monitoring=False,
        )
        self._task.set_parameters_as_dict({"settings": dict(run.settings)})

    def write(self, step: int, metrics: Mapping[str, float], timestamp: float) -> None:
        for name, value in metrics.items():
            chart, _, series = name.partition(".")
            self._task.get_logger().report_scalar(chart, series or chart, value, iteration=step)

    def close(self, status: str) -> None:
        self._task.close()
