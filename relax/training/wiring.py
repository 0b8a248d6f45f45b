"""Connects a run's data, episodes and rewards to the roles of a runtime."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from relax.checkpoint.store import Checkpoint, CheckpointStore
from relax.config.settings import Settings
from relax.data.prompts import PromptSet, row_rewards
from relax.progress import progress
from relax.record import Recorder
from relax.rewards.runner import RewardRunner
from relax.rewards.served import served_rewards
from relax.rollout.evaluation import Evaluation, HeldOut, evaluate, evaluate_examples
from relax.rollout.scheduler import RolloutScheduler
from relax.rollout.sources import Sources
from relax.tasks import race
from relax.training.bad_steps import BadStepKeeper
from relax.training.loop import Loop, RolloutLoop
from relax.training.plan import Plan
from relax.training.protocols import Runtime
from relax.training.saved_batches import SavedBatches, SavingSources, files_to_save
from relax.training.saving import Saver
from relax.training.step_logger import StepLogger
from relax.training.stopping import Stop
from relax.training.task import Task


async def train(plan: Plan, runtime: Runtime, checkpoint: Checkpoint | None, recorder: Recorder, stop: Stop) -> None:
    """Starts the runtime's roles, and trains from the checkpoint to the last step."""
    step = checkpoint.step if checkpoint else 0
    CheckpointStore(plan.run_dir).set_aside_after(step)
    log = StepLogger(plan.settings, recorder, step, runtime.dtype, plan.prompts.names)
    saver = Saver(plan, runtime.trainers, log, step)
    # The reward workers start here, so that they import while the models load.
    with _sources(plan, runtime) as sources, evaluator(plan.settings, plan.task, plan.held_out, runtime) as evaluation:
        kind = RolloutLoop if plan.settings.debug_rollout_only else Loop
        bad_steps = BadStepKeeper(plan, recorder, step, saver.identity["hf_checkpoint"])
        loop = kind(plan, runtime, sources, evaluation, saver, log, bad_steps, stop, step)
        if checkpoint:
            sources.restore(checkpoint.state, step)
            loop.kl_scale = checkpoint.state["kl_scale"]
        with progress("Loading the models"):
            await race(stop.wait(), runtime.start())
        try:
            await loop.run()
        finally:
            await saver.close()
            if loop.step > step:
                log.summary()


def _rewards(
    settings: Settings, sources: dict[str, Settings], sets: dict[str, PromptSet], runtime: Runtime
) -> RewardRunner:
    return RewardRunner(settings, served_rewards(settings, runtime.reward_models.call), sources, row_rewards(sets))


@contextlib.contextmanager
def _sources(plan: Plan, runtime: Runtime) -> Iterator[Sources]:
    settings = plan.settings
    if not settings.samples_responses:
        yield SavedBatches(plan) if settings.debug_train_only else Sources(settings, None, plan.prompts)
        return
    episodes = plan.task.training_episodes(runtime.engines.generate, runtime.sessions)
    with _rewards(settings, settings.by_source(), plan.prompts.sets, runtime) as rewards:
        scheduler = RolloutScheduler(settings, plan.prompts, episodes, plan.scoring(rewards.score))
        with contextlib.closing(scheduler):
            files = files_to_save(settings, plan.run_dir)
            yield SavingSources(plan, scheduler, files) if files else Sources(settings, scheduler, plan.demonstrations)


@contextlib.contextmanager
def evaluator(
    settings: Settings, task: Task, sets: dict[str, PromptSet], runtime: Runtime
) -> Iterator[Callable[[], Awaitable[Evaluation]]]:
    """Gives a function that scores the runtime's current weights on the held-out sets."""
    if not (sets and settings.algorithm_spec.use_rollout):
        yield partial(evaluate_examples, sets, runtime.trainers.assess, settings)
        return
    own, generate = settings.by_held_out_set(), runtime.engines.generate
    held_out = {
        name: HeldOut(prompts, task.held_out_episodes(own[name], generate, runtime.sessions), own[name])
        for name, prompts in sets.items()
    }
    with _rewards(settings, own, sets, runtime) as rewards:
        yield partial(evaluate, held_out, rewards.score)
