"""Checks a run's settings against its model, data and reward, and describes what would happen."""

import importlib.util
import logging
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from relax.backends import models, sizes
from relax.backends.devices import cpu_has_bfloat16
from relax.backends.megatron.families import describe, families
from relax.backends.megatron.layout import check_layout
from relax.backends.megatron.shape import check_shape
from relax.backends.reward_models import check_reward_models
from relax.backends.sglang.check import check_sglang
from relax.checkpoint.export import is_occupied, refuse_unwritable
from relax.checkpoint.scores import reward_fingerprint, score_scale
from relax.checkpoint.store import CheckpointStore
from relax.config.section import flag
from relax.config.settings import Settings
from relax.data.prompts import PromptSet
from relax.data.records import VERSION
from relax.errors import UsageError
from relax.obstacles import Obstacles
from relax.preflight.algorithm import check_algorithm, check_other_models, fitted_to
from relax.preflight.data import check_sets, describe_data
from relax.preflight.environment import local_gpus
from relax.preflight.features import check_runtime, check_tool_calls, check_trainer
from relax.preflight.folders import refuse_unwritable_folder
from relax.preflight.halves import check_half_files, check_halves
from relax.preflight.memory import check_memory
from relax.preflight.stand_ins import StandInTask
from relax.record.sinks import check_sinks
from relax.training.layout import Layout, ServedRole, plan_layout, plural
from relax.training.plan import Plan, Report, export_folder
from relax.training.resuming import as_set_up, refuse_ignored_load
from relax.training.task import NoModel, Task

logger = logging.getLogger(__name__)

ELSEWHERE = " If it is on another machine, give its config.json as --model-config."


class Refused(UsageError):
    """Comes with what the checks could establish all the same."""

    def __init__(self, obstacles: Obstacles, report: Report) -> None:
        super().__init__(str(obstacles.error()))
        self.report = report


def _run_dir(settings: Settings) -> Path:
    new = time.strftime("runs/%Y%m%d-%H%M%S-") + secrets.token_hex(3)
    return Path(settings.run_dir or settings.save or new).expanduser().absolute()


def _check_export(settings: Settings, run_dir: Path) -> None:
    """A run that has finished may find its own export there, which is compared when it is due."""
    if not (target := export_folder(settings, settings.num_rollout)):
        return
    if run_dir.resolve().is_relative_to(os.path.realpath(target)):
        raise UsageError(f"--save-hf {target} would hold the run directory. Give it a folder of its own.")
    if not (is_occupied(target) and max(CheckpointStore(run_dir).folders(), default=0) >= settings.num_rollout):
        try:
            refuse_unwritable(target)
        except UsageError as error:
            raise UsageError(f"--save-hf: {error}") from None


def _check_run_dir(settings: Settings, run_dir: Path) -> None:
    refuse_unwritable_folder(run_dir, f"cannot use {run_dir} as the run directory")
    load = Path(settings.load or run_dir).expanduser()
    if (load / "latest_checkpointed_iteration.txt").exists() or (load / "config.json").exists():
        raise UsageError(f"{load} holds a model, not a run of Relax. Hugging Face weights go to --hf-checkpoint.")
    refuse_ignored_load(settings, run_dir)


def _architecture(config: Any) -> str:
    if family := describe(config) and families()[config.model_type]:
        return f"{family.name}, a family that both trainers take"
    return f"{config.model_type} is of no family that the Megatron trainer has, so it needs --train-backend torch"


def check_model(
    settings: Settings,
    config: Any,
    layout: Layout,
    prompt_tokens: int,
    *,
    here: bool,
    running: bool = False,
    obstacles: Obstacles | None = None,
) -> Report:
    """All that needs only the model's config. `here`: the job would run on this machine, with what is installed."""
    obstacles = obstacles or Obstacles(gathers=False)
    longest = prompt_tokens + settings.longest_response * settings.algorithm_spec.use_rollout
    with obstacles.noted():
        check_algorithm(settings, config)
    with obstacles.noted():
        if layout.ranks:
            check_trainer(settings, config, layout, longest, here=here)
    with obstacles.noted():
        check_shape(settings, config)
    report = _describe(settings, config, layout)
    with obstacles.noted():
        if settings.train_backend == "megatron" and layout.ranks:
            if here and not importlib.util.find_spec("megatron"):
                raise UsageError("--train-backend megatron needs an extra: pip install 'relax-rl[megatron]'")
            report.append(("Megatron", check_layout(settings, config, layout.ranks)))
    with obstacles.noted():
        if settings.rollout_backend == "sglang" and layout.engines:
            report.append(("SGLang", check_sglang(settings, layout.gpus_per_engine, installed=here, config=config)))
    for judge in (each for each in layout.served if each.role == "genrm"):
        with obstacles.noted():
            if settings.for_judge().rollout_backend == "sglang":
                report.append(("Judge", check_sglang(settings.for_judge(), judge.gpus, installed=here)))
    with obstacles.noted():
        report += check_memory(settings, config, layout, prompt_tokens, here=here, running=running)
    return report


def _describe(settings: Settings, config: Any, layout: Layout) -> Report:
    dtype = settings.dtype_on("cuda" if layout.trainer_on_gpu or layout.gpus_per_engine * (not layout.ranks) else "cpu")
    count = sizes.parameter_count(config)
    size = f"about {count / 1e9:.1f}B parameters" if count >= 1e9 else f"about {count / 1e6:.1f}M parameters"
    size += f" besides its {'towers' if models.is_thinker(config) else 'vision tower'}" * models.has_towers(config)
    report = [
        ("Model", f"{settings.hf_checkpoint or 'unnamed'}: {config.model_type}, {size}, {dtype}"),
        ("Architecture", _architecture(config)),
        ("Batch", _batch_arithmetic(settings)),
        ("Placement", f"{layout}{', in this process' * settings.in_process}"),
    ]
    if idle := sorted(settings.resource.keys() - {"actor", "rollout", "critic", *settings.served_roles}):
        report.append(("Note", f"{', '.join(idle)} in --resource: that work is done on the actor's devices"))
    if "critic" in settings.resource:
        report.append(("Note", "the actor and the critic each use all of the trainer's ranks, in turn"))
    if "rollout" in settings.resource and not layout.engines:
        report.append(("Note", f"rollout in --resource: this {settings.algorithm} job starts no engine"))
    if layout.colocate and any(each.gpus for each in layout.served):
        report.append(("Note", "a judge or a reward model has GPUs of its own, also under --colocate"))
    return report


def _batch_arithmetic(s: Settings) -> str:
    return (
        f"{plural(s.rollout_batch_size, 'prompt')} x {plural(s.n_samples_per_prompt, 'response')} = "
        f"{s.samples_per_step:,} samples a step, in {plural(s.updates_per_step, 'update')} of "
        f"{s.samples_per_update:,}; {plural(s.num_rollout, 'step')} = "
        f"{plural(s.num_rollout * s.updates_per_step, 'update')}"
    )


def _check_weights(settings: Settings) -> None:
    """Checks that local model folders hold their weights. The run itself downloads those of a hub name."""
    for name in settings.models.values():
        if Path(name).expanduser().is_dir():
            models.model_folder(name)


def _warnings(settings: Settings, layout: Layout) -> Iterator[str]:
    if settings.lr == 0:
        yield "--lr is 0, so the model will not change"
    if settings.dtype == "bfloat16" and not layout.gpus and not cpu_has_bfloat16():
        yield "this CPU has no instructions for bfloat16, so --dtype float32 would be faster"
    if settings.sft_warmup_steps + settings.num_critic_only_steps >= settings.num_rollout:
        yield "the warm-up takes all of --num-rollout, so the policy gets no step of RL"
    if settings.rollout_top_k == 1:
        yield "--rollout-top-k 1 makes a group's responses all the same, so there is nothing to learn from"
    if layout.colocate and settings.max_staleness:
        yield "on shared GPUs the trainer and the engines take turns, so --max-staleness overlaps little"
    if settings.use_kl_loss and not (settings.kl_loss_coef or settings.kl_coef):
        yield "--kl-loss-coef is 0, so the reference model takes memory and time only to report kl_mean"


def _check_files(settings: Settings, task: Task, obstacles: Obstacles, *, here: bool) -> None:
    """The trackers, and the other models that a run loads."""
    checks = [partial(check_sinks, settings), partial(_check_weights, settings)] * here
    if not isinstance(task, StandInTask):
        checks += [partial(check_other_models, settings, task.config, task.tokenizer)]
        checks += [partial(check_reward_models, settings)]
    for check in checks:
        with obstacles.noted():
            check()
    with obstacles.noted():
        for each in settings.variants():
            check_tool_calls(each, task.format)


def preflight(
    settings: Settings,
    *,
    running: bool = False,
    elsewhere: bool = False,
    stand_ins: StandInTask | None = None,
    obstacles: Obstacles | None = None,
) -> Plan:
    """Raises UsageError for whatever would fail later: for the first thing, or with `obstacles` for all of them.

    `running`: the job is about to start. `elsewhere`: it is for another machine, whose folders are left alone.
    """
    obstacles = obstacles or Obstacles(gathers=False)
    elsewhere = elsewhere or stand_ins is not None
    run_dir = _run_dir(settings)
    gpus = 0 if elsewhere else local_gpus()
    layout = prompts = demonstrations = None
    data_version, held_out, data, report = VERSION, dict[str, PromptSet](), Report(), Report()
    with obstacles.noted():
        if not elsewhere:
            _check_run_dir(settings, run_dir)
            settings, data_version = as_set_up(settings, run_dir)
    with obstacles.noted():
        check_halves(settings)
    with obstacles.noted():
        layout = plan_layout(settings, min(gpus, 1) if settings.in_process else gpus)
        check_runtime(settings, layout)
        if running and settings.in_process and layout.gpus > gpus:
            raise UsageError("--resource asks for a GPU, but this process sees none.")
    here = running or (not elsewhere and (gpus > 0 or not (layout and layout.gpus)))
    try:
        task = stand_ins or replace(Task.of(settings), data_version=data_version)
    except UsageError as error:
        may_be_elsewhere = isinstance(error, NoModel) and obstacles.gathers
        obstacles.add(f"{error}{ELSEWHERE * may_be_elsewhere}")
        raise obstacles.error() from None
    _check_files(settings, task, obstacles, here=here)
    with obstacles.noted():
        prompts, demonstrations = task.training_prompts(), task.demonstrations()
        settings = fitted_to(settings, prompts)
        task = replace(task, settings=settings)
    with obstacles.noted():
        if not elsewhere:
            _check_export(settings, run_dir)
    with obstacles.noted():
        data += [] if elsewhere else check_half_files(settings, run_dir, task.config)
    with obstacles.noted():
        held_out = {} if settings.eval_interval == 0 or settings.debug_train_only else task.held_out_prompts()
    if layout:
        longest = prompts.longest if prompts else 1
        report = check_model(settings, task.config, layout, longest, here=here, running=running, obstacles=obstacles)
    with obstacles.noted():
        data += describe_data(settings, prompts, held_out) if prompts else ()
    stood_in = [("Stood in", note) for note in (stand_ins.notes if stand_ins else ())]
    if obstacles.messages or not (layout and prompts):
        raise Refused(obstacles, (report or [("Architecture", _architecture(task.config))]) + stood_in)

    report[1:1] = [("SFT data", f"{demonstrations.summary()} From {demonstrations.files}")] if demonstrations else []
    report[1:1] = [("Algorithm", settings.algorithm), *data]
    report += [("Run", str(run_dir)), *(("Warning", text) for text in _warnings(settings, layout))]
    report += stood_in
    unchecked = {
        f"that the cluster has {plural(layout.gpus, 'GPU')}": not running and layout.gpus > gpus,
        "the packages installed where the job will run": not here,
        "the model's weights": not here,
        **{flag(name): stand_ins for name in settings.models if name != "hf_checkpoint"},
        "the run directory, and any checkpoint in it": elsewhere,
    }
    if any(unchecked.values()):
        report.append(("Not checked", "; ".join(what for what, applies in unchecked.items() if applies)))
    scale = score_scale(settings, (each.fingerprint for each in held_out.values()))
    scales = {"reward": reward_fingerprint(settings), "score_scale": scale}
    return Plan(
        settings, task, prompts, held_out, run_dir, layout, report, demonstrations=demonstrations, scales=scales
    )


def check_evaluation(settings: Settings) -> tuple[Task, dict[str, PromptSet], Layout]:
    """For `relax eval`, which loads one engine, or without rollouts one torch trainer, on this machine."""
    task, gpus = Task.of(settings), min(local_gpus(), settings.rollout_num_gpus_per_engine)
    sets, rollouts = task.held_out_prompts(), settings.algorithm_spec.use_rollout
    if rollouts:
        check_reward_models(settings)
        check_sets(settings, sets, held_out=True, trains=False)
        for name, prompts in sets.items():
            logger.info("%s: %s", name, prompts.summary())
    else:
        task = replace(task, settings=fitted_to(settings.replace(train_backend="torch"), next(iter(sets.values()))))
    served = tuple(ServedRole(role, 1, min(gpus, 1)) for role in settings.served_roles)
    return task, sets, Layout(1, gpus > 0, int(rollouts), gpus, False, 1, served)
