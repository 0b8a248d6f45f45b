"""Starts the roles on Ray, runs the loop under supervision, and starts again after a trainer is lost."""

import asyncio
import contextlib
import logging
from pathlib import Path

import ray

from relax.checkpoint.store import Checkpoint
from relax.config.sources import paths_of
from relax.errors import RelaxError, TrainerLost
from relax.jobs.connection import Connection
from relax.jobs.stacks import key_on_ray, submission_id
from relax.jobs.visibility import verify_paths
from relax.record import Recorder
from relax.rollout.openai_api import AgentSessions
from relax.runtime.monitor import Monitor
from relax.runtime.ray.engines import RayEngines
from relax.runtime.ray.placement import Placer, cluster_gpus, live_nodes
from relax.runtime.ray.reward_models import RayRewardModels
from relax.runtime.ray.routes import cluster_routes
from relax.runtime.ray.serving import ServeApp
from relax.runtime.ray.trainers import RayTrainers
from relax.runtime.routes import serving
from relax.stacks.snapshot import CONTROLLER
from relax.tasks import in_background, race, task_group
from relax.training import wiring
from relax.training.layout import plan_layout
from relax.training.plan import Plan
from relax.training.stopping import Stop

logger = logging.getLogger(__name__)


class RayRuntime:
    """The Serve app lasts for the whole job. The actors last for one attempt."""

    def __init__(self, plan: Plan, connection: Connection, recorder: Recorder, stop: Stop) -> None:
        self._plan, self._settings, self._recorder, self._stop = plan, plan.settings, recorder, stop
        self._placer = Placer(plan.settings, plan_layout(plan.settings, cluster_gpus()), connection.private)
        self._placer.check_capacity(self._placer.layout)
        self.app, self.sessions = ServeApp(connection.private), AgentSessions()
        self.monitor = Monitor(key_on_ray(), CONTROLLER, plan.settings.stall_timeout)
        self.dtype = plan.settings.dtype_on("cuda" if self._placer.layout.trainer_on_gpu else "cpu")

    async def attempt(self, checkpoint: Checkpoint | None) -> None:
        settings, placer, recorder = self._settings, self._placer, self._recorder
        self._checkpoint, self._trainer_ready = checkpoint, asyncio.Event()
        with contextlib.ExitStack() as stack:
            stack.callback(placer.close)
            placements = await race(self._stop.wait(), placer.place_trainer())
            await in_background(self._verify_files, {placement.node for placement in placements})
            self.trainers = stack.enter_context(contextlib.closing(RayTrainers(settings, placer, placements)))
            self.reward_models = stack.enter_context(contextlib.closing(RayRewardModels(settings, placer, recorder)))
            version = checkpoint.step if checkpoint else 0
            self.engines = RayEngines(settings, placer, self.app, self.trainers, recorder, version)
            await race(self._supervise(), wiring.train(self._plan, self, checkpoint, recorder, self._stop))

    async def start(self) -> None:
        async with task_group() as group:
            for work in (self._start_trainer(), self._deploy(), self.reward_models.start()):
                group.create_task(work)
            await self.engines.started.wait()
        self.monitor.start_watchdog()
        logger.info("Started %s.", self._placer.layout)

    async def _start_trainer(self) -> None:
        if not self._placer.layout.ranks:
            return
        async with self.engines.weights_lock:
            await self.trainers.start(self._checkpoint.folder if self._checkpoint else None)
            if self._placer.layout.colocate:
                await self.trainers.offload()
        ranks = self.trainers.placements
        nodes, gpus = [rank.ip for rank in ranks], [rank.gpus for rank in ranks]
        self._recorder.log_event("trainer_started", dtype=self.dtype, pids=self.trainers.pids, nodes=nodes, gpus=gpus)
        self._trainer_ready.set()

    async def _deploy(self) -> None:
        if not self.app.url:
            await in_background(self.app.deploy, self.sessions.url)
            layout = self._placer.layout
            roles = ["rollout"] * bool(layout.engines) + ["trainer"] * bool(layout.ranks) + self._settings.served_roles
            self._recorder.log_event("routes", None, **dict.fromkeys(roles, self.app.url))

    async def _supervise(self) -> None:
        if self._placer.layout.colocate:  # An engine may need the memory that the trainer frees.
            await self._trainer_ready.wait()
        try:
            await self.engines.supervise()
        except TrainerLost:
            raise
        except RelaxError as failure:  # The trainer is sound, so the loop finishes its update and saves.
            self._stop.request(failure)
        await asyncio.Future()

    def _verify_files(self, trainer_nodes: set[str]) -> None:
        """On the trainer's nodes, and on every node that an engine could be placed on."""
        settings, resource = self._settings, "GPU" if self._placer.layout.gpus_per_engine else "CPU"
        nodes = trainer_nodes | {node["NodeID"] for node in live_nodes() if node["Resources"].get(resource)}
        paths = {
            "the model": settings.hf_checkpoint,
            "the reference model": settings.models.get("teacher_load") or settings.models.get("ref_load"),
            "the critic": settings.models.get("critic_load"),
            "the judge": settings.models.get("genrm_model_path"),
            "the reward model": settings.models.get("reward_model"),
            "the checkpoint": self._checkpoint.folder if self._checkpoint else None,
        }
        paths |= {f"the data {path}": path for path in paths_of(settings.prompt_data) if Path(path).exists()}
        # Data inside an uploaded working directory reaches each node with its first worker, and needs no check.
        readable = {label: str(path) for label, path in paths.items() if path and Path(path).is_absolute()}
        readable = {label: path for label, path in readable.items() if "runtime_resources" not in path}
        verify_paths(nodes, readable, self._plan.run_dir)


async def run_on_ray(
    connection: Connection, plan: Plan, checkpoint: Checkpoint | None, recorder: Recorder, stop: Stop
) -> None:
    runtime, most = RayRuntime(plan, connection, recorder, stop), plan.settings.max_restarts
    async with contextlib.AsyncExitStack() as stack:
        routes = cluster_routes(runtime, plan.run_dir, connection.token)
        runtime.sessions.url = await stack.enter_async_context(serving(routes))
        stack.callback(runtime.app.remove)
        stack.enter_context(runtime.monitor)
        job = submission_id() or (None if connection.private else ray.get_runtime_context().get_job_id())
        runtime.monitor.announce(recorder, job, one_machine=connection.private)
        for restart in range(most + 1):
            try:
                return await runtime.attempt(checkpoint)
            except TrainerLost as loss:
                stop.raise_if_requested()
                if restart == most:
                    raise RelaxError(f"{loss} The run has used up its {most} restarts (--max-restarts).") from None
                checkpoint = plan.checkpoint_to_resume()
                origin = checkpoint.folder if checkpoint else "the beginning, as there is no checkpoint yet"
                logger.warning("warning: restart %d of %d, from %s: %s", restart + 1, most, origin, loss)
                recorder.rewind(checkpoint.step if checkpoint else 0)
                recorder.log_event("restart", reason=str(loss))
