"""Runs a plan on Ray: opens its recording and its cluster, and closes both."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from relax.backends.models import model_folder
from relax.checkpoint.store import Checkpoint, CheckpointStore
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.importing import is_path
from relax.jobs.connection import connect
from relax.jobs.diagnostics import stack_dump_interval
from relax.jobs.visibility import refuse_transient_run_dir
from relax.preflight.plan import Plan
from relax.progress import progress
from relax.record import Recorder, Run
from relax.runtime.scaling import forget_request
from relax.runtime.stopping import Halted, Interrupted

logger = logging.getLogger(__name__)

# The user's code that trainers run.
PARTS = ("algorithm", "advantage_fn", "policy_loss", "entropy_loss", "kl_loss_type", "kl_penalty_type")


def _for_actors(settings: Settings, run_dir: Path) -> Settings:
    """Actors have another working directory, so folders become absolute. Hub names stay: a node has its own cache."""
    folders = {name: value for name, value in settings.models.items() if Path(value).expanduser().is_dir()}
    files = {name: value for name in PARTS if is_path(value := getattr(settings, name)) and ".py:" in value}
    local = {name: str(Path(value).expanduser().absolute()) for name, value in (folders | files).items()}
    return settings.model_copy(update=local | {"run_dir": str(run_dir)})


def _last_recorded_step(run_dir: Path) -> int:
    with contextlib.suppress(UsageError):
        return max((row["step"] for row in Run.open(run_dir).steps()), default=0)
    return 0


def _what_was_kept(plan: Plan, resumed: Checkpoint | None) -> str:
    saved = next(iter(CheckpointStore(plan.run_dir).folders().values()), resumed and resumed.folder)
    if not saved:
        return "No checkpoint was kept, so the same command starts again."
    named = plan.settings.run_dir or plan.settings.save
    return f"Kept {saved}. To go on from it, run the same command{'' if named else f' with --run-dir {plan.run_dir}'}."


def _note_what_was_kept(error: BaseException | None, plan: Plan, resumed: Checkpoint | None) -> None:
    if error and not isinstance(error, Halted):  # A halt names an earlier checkpoint to go on from.
        error.add_note(_what_was_kept(plan, resumed))


def run_job(plan: Plan, checkpoint: Checkpoint | None) -> None:
    settings = plan.settings
    refuse_transient_run_dir(plan.run_dir)
    stack_dump_interval()
    for name in settings.models.values():
        model_folder(name)  # Downloads the weights, once and before any deadline runs.
    with contextlib.ExitStack() as stack:
        step, recorded = checkpoint.step if checkpoint else 0, _last_recorded_step(plan.run_dir)
        recorder = stack.enter_context(Recorder.for_run(plan.run_dir, settings, step))
        stack.push(lambda _, error, __: _note_what_was_kept(error, plan, checkpoint))
        if recorded > step:
            logger.warning("Steps %d to %d were not saved. They are withdrawn, and trained again.", step + 1, recorded)
        if checkpoint and checkpoint.state.get("reward", plan.scales["reward"]) != plan.scales["reward"]:
            logger.warning("The reward has changed since %s. Later rewards may be on another scale.", checkpoint.folder)
            recorder.log_event("reward_changed", first_step=step + 1)
        forget_request(plan.run_dir)
        # Serve takes a while to import, so that is done while Ray starts.
        with progress("Starting Ray"):
            cluster = connect(settings.ray_address, meanwhile=lambda: import_module("ray.serve"))
            connection = stack.enter_context(cluster)
        from relax.runtime.attempts import run_with_restarts

        placed = replace(plan, settings=_for_actors(settings, plan.run_dir))
        try:
            asyncio.run(run_with_restarts(placed, checkpoint, connection, recorder))
        except (Halted, Interrupted) as stop:
            recorder.close("halted" if isinstance(stop, Halted) else "interrupted")
            raise
