"""Brings the roles up, runs the loop, takes them down, and does so again after a loss."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from relax.checkpoint.store import Checkpoint, CheckpointStore
from relax.config.data import paths_of
from relax.errors import RelaxError
from relax.jobs.connection import Connection
from relax.jobs.visibility import verify_paths
from relax.preflight.layout import plan_layout
from relax.preflight.plan import Plan
from relax.progress import progress
from relax.record import Recorder
from relax.rewards.grader import Grader
from relax.rewards.served import served_rewards
from relax.rollout.evaluation import evaluate, evaluate_examples
from relax.rollout.sources import Sources
from relax.rollout.supply import Supply
from relax.runtime.agent_route import attend
from relax.runtime.engines import Engines
from relax.runtime.failures import Lost
from relax.runtime.graders import Graders
from relax.runtime.journal import Journal
from relax.runtime.loop import Loop
from relax.runtime.placement import Placer, cluster_gpus, live_nodes
from relax.runtime.saving import Saver
from relax.runtime.serving import Fronts
from relax.runtime.stopping import Stop
from relax.runtime.trainers import Trainers
from relax.tasks import all_of, in_background, unless

logger = logging.getLogger(__name__)


async def run_with_restarts(
    plan: Plan, checkpoint: Checkpoint | None, connection: Connection, recorder: Recorder
) -> None:
    settings, stop = plan.settings, Stop()
    stop.on_signals(recorder.note_stopping)
    fronts = Fronts(
        connection, plan.run_dir, [*["rollout"] * settings.declared.use_rollout, "trainer", *settings.served_roles]
    )
    placer = Placer(settings, plan_layout(settings, cluster_gpus()), connection.private)
    placer.check_capacity(placer.layout)
    try:
        for restart in range(settings.max_restarts + 1):
            try:
                return await _attempt(plan, checkpoint, fronts, placer, recorder, stop)
            except Lost as loss:
                stop.raise_if_requested()
                if restart == settings.max_restarts:
                    raise RelaxError(f"{loss} The run has used up its {restart} restarts (--max-restarts).") from None
                checkpoint = plan.checkpoint_to_resume()
                origin = checkpoint.folder if checkpoint else "the beginning, as there is no checkpoint yet"
                logger.warning(
                    "warning: restart %d of %d, from %s: %s", restart + 1, settings.max_restarts, origin, loss
                )
                recorder.rewind(checkpoint.step if checkpoint else 0)
                recorder.log_event("restart", reason=str(loss))
    finally:
        fronts.remove()


async def _attempt(
    plan: Plan, checkpoint: Checkpoint | None, fronts: Fronts, placer: Placer, recorder: Recorder, stop: Stop
) -> None:
    settings, step = plan.settings, checkpoint.step if checkpoint else 0
    CheckpointStore(plan.run_dir).set_aside_after(step)
    dtype = settings.dtype_on("cuda" if placer.layout.trainer_on_gpu else "cpu")
    journal = Journal(settings, recorder, step, dtype)

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(placer.close)
        seats = await unless(stop.wait(), placer.trainer_seats())
        await in_background(_verify_files, plan, checkpoint, {seat.node for seat in seats}, placer)
        trainers = Trainers(settings, placer, fronts, seats)
        stack.callback(trainers.close)
        engines = Engines(settings, placer, fronts, trainers, recorder, step)
        graders = Graders(settings, placer, fronts, recorder)
        stack.callback(graders.close)
        sources, evaluation = _sources(plan, fronts, trainers, graders, stack)
        saver = Saver(plan, trainers, journal, step)
        stack.push_async_callback(saver.abandon)
        loop = Loop(plan, sources, trainers, engines, graders, saver, journal, evaluation, stop, step)
        if checkpoint:
            sources.restore(checkpoint.state, step)
            loop.kl_scale = checkpoint.state["kl_scale"]
        trainer_ready = asyncio.Event()

        async def start_trainer() -> None:
            async with engines.weights_steady:
                await trainers.start(checkpoint.folder if checkpoint else None)
                if placer.layout.colocate:
                    await trainers.call("offload")
            recorder.log_event(
                "trainer_started",
                dtype=dtype,
                pids=trainers.pids,
                nodes=[s.ip for s in seats],
                gpus=[s.gpus for s in seats],
            )
            trainer_ready.set()

        async def start_fronts() -> None:
            if not fronts.ready.is_set():
                await in_background(fronts.deploy)
                recorder.log_event("routes", None, **fronts.urls)
                fronts.ready.set()

        async def supervise() -> None:
            if placer.layout.colocate:  # An engine sizes its cache by the memory that it finds free.
                await trainer_ready.wait()
            agents = [attend(fronts.desk, partial(fronts.call, "rollout"))] if settings.has_agent else []
            try:
                await all_of(engines.supervise(), *agents)
            except Lost:
                raise
            except RelaxError as failure:  # The trainer is sound, so the loop finishes its update and saves.
                stop.request(failure)
                await asyncio.Event().wait()

        async def work() -> None:
            with progress("Loading the models"):
                starting = all_of(start_trainer(), start_fronts(), graders.start(), engines.started.wait())
                await unless(stop.wait(), starting)
            logger.info("Started %s.", placer.layout)
            await loop.run()

        try:
            await unless(supervise(), work())
        finally:
            if loop.step > step:
                logger.info("%s", journal.doctor.summary())


def _sources(
    plan: Plan, fronts: Fronts, trainers: Trainers, graders: Graders, stack: contextlib.AsyncExitStack
) -> tuple[Sources, Callable[[], Awaitable[dict[str, float]]]]:
    """What the steps are drawn from, and what evaluates the weights."""
    settings, task = plan.settings, plan.task
    if not settings.declared.use_rollout:
        return Sources(settings, None, plan.prompts), partial(evaluate_examples, plan.held_out, trainers.assess)
    served = served_rewards(settings, graders.reach)
    grader = held_out_grader = stack.enter_context(Grader(settings, served))
    if plan.held_out:
        held_out_grader = stack.enter_context(Grader(settings.for_evaluation(), served))
    supply = Supply(
        settings, plan.prompts, task.training_episodes(fronts.generate, fronts.desk), plan.scoring(grader.score)
    )
    stack.callback(supply.close)
    episodes = task.held_out_episodes(fronts.generate, fronts.desk)
    return Sources(settings, supply, plan.demonstrations), partial(
        evaluate, plan.held_out, episodes, held_out_grader.score, settings
    )


def _verify_files(plan: Plan, checkpoint: Checkpoint | None, trainer_nodes: set[str], placer: Placer) -> None:
    """On the trainer's nodes, and on every node that an engine could be placed on."""
    settings, resource = plan.settings, "GPU" if placer.layout.gpus_per_engine else "CPU"
    nodes = trainer_nodes | {node["NodeID"] for node in live_nodes() if node["Resources"].get(resource)}
    paths = {
        "the model": settings.hf_checkpoint,
        "the reference model": settings.models.get("teacher_load") or settings.models.get("ref_load"),
        "the critic": settings.models.get("critic_load"),
        "the judge": settings.models.get("genrm_model_path"),
        "the reward model": settings.models.get("reward_model"),
        "the checkpoint": checkpoint.folder if checkpoint else None,
    }
    paths |= {f"the data {path}": path for path in paths_of(settings.prompt_data) if Path(path).exists()}
    # Data inside an uploaded working directory reaches each node with its first worker, and needs no check.
    readable = {label: str(path) for label, path in paths.items() if path and Path(path).is_absolute()}
    verify_paths(
        nodes, {label: path for label, path in readable.items() if "runtime_resources" not in path}, plan.run_dir
    )
