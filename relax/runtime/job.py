"""Runs a job from its settings: checks it, opens its recording and its runtime, trains, and exports."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from relax.backends.export import export_model, is_export_of
from relax.backends.models import model_folder
from relax.checkpoint.store import Checkpoint, CheckpointStore
from relax.config.settings import Settings
from relax.errors import RelaxError, UsageError
from relax.importing import is_path
from relax.jobs.connection import connect
from relax.jobs.diagnostics import stack_dump_interval
from relax.jobs.visibility import refuse_transient_run_dir
from relax.preflight.checks import preflight
from relax.progress import progress
from relax.record import Recorder, Run
from relax.runtime.monitor import Stalled
from relax.runtime.scaling import forget_request
from relax.tasks import outside_event_loop
from relax.training.plan import Plan, export_folder, format_report
from relax.training.stopping import Halted, Interrupted, Stop

logger = logging.getLogger(__name__)

# The user's code that trainers run.
PARTS = ("algorithm", "advantage_fn", "policy_loss", "entropy_loss", "kl_loss_type", "kl_penalty_type")


def _with_absolute_paths(settings: Settings, run_dir: Path) -> Settings:
    """Actors have another working directory, so folders become absolute. Hub names stay: a node has its own cache."""
    folders = {name: value for name, value in settings.models.items() if Path(value).expanduser().is_dir()}
    files = {name: value for name in PARTS if is_path(value := getattr(settings, name)) and ".py:" in value}
    local = {name: str(Path(value).expanduser().absolute()) for name, value in (folders | files).items()}
    return settings.replace(**local, run_dir=str(run_dir))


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


def _open_runtime(settings: Settings, stack: contextlib.ExitStack) -> Callable[..., Awaitable[None]]:
    if settings.in_process:
        from relax.runtime.local import run_in_process

        return run_in_process
    with progress("Starting Ray"):
        connection = stack.enter_context(connect(settings.ray_address, serve=True))
    from relax.runtime.ray.runtime import run_on_ray

    return partial(run_on_ray, connection)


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
        run = _open_runtime(settings, stack)
        plan = replace(plan, settings=_with_absolute_paths(settings, plan.run_dir))

        async def run_until_stopped() -> None:
            with (stop := Stop()).on_signals(recorder.note_stopping):
                await run(plan, checkpoint, recorder, stop)

        try:
            with outside_event_loop(), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                runner.run(run_until_stopped())
        except Stalled as stall:
            raise RelaxError(str(stall)) from None
        except (Halted, Interrupted) as stop:
            recorder.close("halted" if isinstance(stop, Halted) else "interrupted")
            raise


def run_training(settings: Settings) -> tuple[Plan, Path | None]:
    """Checks, trains or resumes, and exports. Returns the plan, and the folder of --save-hf."""
    plan = preflight(settings, running=True)
    settings, checkpoint = plan.settings, plan.checkpoint_to_resume()
    logger.info("%s", format_report(plan.report + ([("Resuming", str(checkpoint.folder))] if checkpoint else [])))
    finished = checkpoint is not None and checkpoint.step >= settings.num_rollout
    if finished:
        logger.info(
            "All %d steps are done already. Raise --num-rollout, or choose another --run-dir.", settings.num_rollout
        )
    else:
        run_job(plan, checkpoint)
    saved = CheckpointStore(plan.run_dir).folders()
    step = checkpoint.step if checkpoint and finished else settings.num_rollout
    if target := export_folder(settings, step):
        last, model = checkpoint.folder if checkpoint and finished else saved[step], settings.hf_checkpoint
        if not (finished and is_export_of(last, target, model, settings.trust_remote_code)):
            export_model(last, target, model, settings.trust_remote_code)
            logger.info("Exported %s", target)
    return plan, target
