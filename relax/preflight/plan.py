"""Checks a run's settings against its model, data and reward, and describes what would happen."""

import importlib.util
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from relax.backends import models
from relax.backends.megatron.layout import check_layout, check_shape, memory_per_rank
from relax.checkpoint.export import refuse_occupied
from relax.checkpoint.identity import identity_of, refuse_changes
from relax.checkpoint.store import Checkpoint, CheckpointStore
from relax.config.settings import Settings
from relax.data.prompts import PromptSet
from relax.data.stream import PromptStream
from relax.errors import UsageError
from relax.preflight import memory
from relax.preflight.environment import local_gpus
from relax.preflight.layout import Layout, plan_layout, plural
from relax.preflight.stand_ins import StandInTask
from relax.preflight.task import Task
from relax.record import check_sinks
from relax.rewards.grader import check_reward
from relax.rollout.filters import load_filter
from relax.rollout.supply import Score

Report = list[tuple[str, str]]
"""Lines for the user, each with its heading."""


@dataclass(frozen=True)
class Plan:
    settings: Settings
    task: Task
    prompts: PromptSet
    held_out: dict[str, PromptSet]
    run_dir: Path
    report: Report
    scoring: Callable[[Score], Score] = lambda score: score
    """Wraps the scoring of training samples, for a rehearsal."""

    def identity(self) -> dict[str, Any]:
        s = self.settings
        reference = models.model_folder(s.ref_load or s.hf_checkpoint) if s.needs_reference else None
        return identity_of(s, models.model_folder(s.hf_checkpoint), reference)

    def checkpoint_to_resume(self) -> Checkpoint | None:
        """The run's own latest checkpoint, or else that of --load. Raises if resuming it would corrupt the run."""
        checkpoint = CheckpointStore(self.run_dir).latest()
        if not checkpoint and self.settings.load:
            checkpoint = CheckpointStore(Path(self.settings.load).expanduser()).latest()
        if checkpoint:
            refuse_changes(checkpoint.state["identity"], self.identity(), checkpoint.folder)
            stream = PromptStream(self.prompts, self.settings.seed, self.settings.rollout_shuffle)
            stream.restore(checkpoint.state["supply"]["stream"])
        return checkpoint


def export_folder(settings: Settings) -> Path | None:
    name = (settings.save_hf or "").replace("{rollout_id}", str(settings.num_rollout))
    return Path(name).expanduser() if name else None


def _run_dir(settings: Settings) -> Path:
    return Path(settings.run_dir or settings.save or time.strftime("runs/%Y%m%d-%H%M%S")).expanduser().absolute()


def _check_run_dir(settings: Settings, run_dir: Path) -> None:
    existing = next(path for path in (run_dir, *run_dir.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(
            f"cannot use {run_dir} as the run directory: {existing} is not a folder that you can write to."
        )
    load = Path(settings.load or run_dir).expanduser()
    if (load / "latest_checkpointed_iteration.txt").exists() or (load / "config.json").exists():
        raise UsageError(f"{load} holds a model, not a run of Relax. Hugging Face weights go to --hf-checkpoint.")
    if (target := export_folder(settings)) and settings.num_rollout not in CheckpointStore(run_dir).folders():
        refuse_occupied(target)


def _check_algorithm(settings: Settings, config: Any) -> None:
    if settings.n_samples_per_prompt < 2:
        raise UsageError("GRPO compares the responses to one prompt, so --n-samples-per-prompt must be at least 2.")
    if (settings.over_sampling_batch_size or settings.rollout_batch_size) < settings.rollout_batch_size:
        raise UsageError(f"--over-sampling-batch-size is less than --rollout-batch-size {settings.rollout_batch_size}.")
    if settings.kl_target and not settings.needs_reference:
        raise UsageError("--kl-target adapts a KL term, but none is on. Add --use-kl-loss or --kl-coef.")
    if settings.use_rollout_routing_replay and config.model_type != "qwen3_moe":
        raise UsageError(
            f"--use-rollout-routing-replay supports qwen3_moe models, and this one is {config.model_type}."
        )
    load_filter(settings)


def check_model(settings: Settings, config: Any, layout: Layout, prompt_tokens: int, *, here: bool) -> Report:
    """All that needs only the model's config. `here`: the job would run on this machine, with what is installed."""
    _check_algorithm(settings, config)
    check_shape(settings, config)
    dtype = settings.dtype_on("cuda" if layout.trainer_on_gpu else "cpu")
    count = memory.parameter_count(config)
    size = f"about {count / 1e9:.1f}B parameters" if count >= 1e9 else f"about {count / 1e6:.1f}M parameters"
    report = [("Model", f"{settings.hf_checkpoint or 'unnamed'}: {config.model_type}, {size}, {dtype}")]
    report += [("Batch", _batch_arithmetic(settings)), ("Placement", str(layout))]
    if idle := sorted(settings.resource.keys() - {"actor", "rollout"}):
        report.append(("Note", f"{', '.join(idle)} in --resource: that work is done on the actor's devices"))
    if settings.train_backend == "megatron":
        if here and not importlib.util.find_spec("megatron"):
            raise UsageError("--train-backend megatron needs an extra: pip install 'relax-rl[megatron]'")
        report.append(("Megatron", check_layout(settings, config, layout.ranks)))
        trainer = memory_per_rank(settings, config, layout.ranks)
    else:
        trainer = memory.torch_trainer_bytes(settings, config, layout, prompt_tokens)
    if settings.rollout_backend == "sglang":
        from relax.backends.sglang.check import check_sglang

        report.append(("SGLang", check_sglang(settings, layout.gpus_per_engine, installed=here, config=config)))
    weights, cache = memory.engine_bytes(settings, config, layout, prompt_tokens)
    rank, engine = "GPU" if layout.trainer_on_gpu else "rank", "GPU" if layout.gpus_per_engine else "process"
    estimate = f"about {trainer / 1e9:.1f} GB a trainer {rank}; {weights / 1e9:.1f} GB an engine {engine}"
    report.append(("Memory", f"{estimate}, and up to {cache / 1e9:.1f} GB of KV cache"))
    total = psutil.virtual_memory().total
    if here and not layout.gpus and trainer * layout.ranks + weights * layout.engines > total:
        report.append(("Warning", f"this machine has {total / 1e9:.0f} GB. Try a lower --max-tokens-per-gpu"))
    return report


def _batch_arithmetic(s: Settings) -> str:
    return (
        f"{plural(s.rollout_batch_size, 'prompt')} x {s.n_samples_per_prompt} responses = {s.samples_per_step:,} "
        f"samples a step, in {plural(s.updates_per_step, 'update')} of {s.samples_per_update:,}; "
        f"{plural(s.num_rollout, 'step')} = {plural(s.num_rollout * s.updates_per_step, 'update')}"
    )


def _check_reference(settings: Settings, config: Any) -> None:
    if settings.needs_reference and settings.ref_load:
        try:
            theirs = models.load_config(settings.ref_load, settings.trust_remote_code).get_text_config().vocab_size
        except UsageError as error:
            raise UsageError(f"--ref-load takes a Hugging Face model, and may be left out: {error}") from None
        if theirs != (ours := config.get_text_config().vocab_size):
            raise UsageError(f"--ref-load has a vocabulary of {theirs} tokens, but --hf-checkpoint has {ours}.")


def _check_weights(settings: Settings) -> None:
    """Those of a name on the hub are left for the run to download."""
    for name in (settings.hf_checkpoint, settings.ref_load if settings.needs_reference else None):
        if name and Path(name).expanduser().is_dir():
            models.model_folder(name)


def _warnings(settings: Settings, layout: Layout) -> Iterator[str]:
    if settings.lr == 0:
        yield "--lr is 0, so the model will not change"
    if settings.rollout_top_k == 1:
        yield "--rollout-top-k 1 makes a group's responses all the same, so there is nothing to learn from"
    if layout.colocate and settings.max_staleness:
        yield "on shared GPUs the trainer and the engines take turns, so --max-staleness overlaps little"
    if settings.use_kl_loss and not (settings.kl_loss_coef or settings.kl_coef):
        yield "--kl-loss-coef is 0, so the reference model takes memory and time only to report kl_mean"


def _describe_data(settings: Settings, prompts: PromptSet, held_out: dict[str, PromptSet]) -> Iterator[tuple[str, str]]:
    epochs = settings.num_rollout * settings.rollout_batch_size / len(prompts)
    yield "Data", f"{prompts.summary()} The run takes {epochs:,.2f} epochs."
    yield "Reward", check_reward(settings, prompts.first())
    for name, each in held_out.items():
        check_reward(settings.for_evaluation(), each.first())
        yield "Held out", f"{name}: {each.summary()}"


def preflight(
    settings: Settings, *, running: bool = False, elsewhere: bool = False, stand_ins: StandInTask | None = None
) -> Plan:
    """Raises UsageError for whatever would fail later.

    `running`: the job is about to start. `elsewhere`: it is for another machine, whose folders are left alone.
    """
    elsewhere = elsewhere or stand_ins is not None
    run_dir = _run_dir(settings)
    if not elsewhere:
        _check_run_dir(settings, run_dir)
    gpus = 0 if elsewhere else local_gpus()
    layout = plan_layout(settings, gpus)
    here = running or (not elsewhere and (gpus > 0 or not layout.gpus))
    task = stand_ins or Task.of(settings)
    if here:
        check_sinks(settings)
        _check_weights(settings)
    if not stand_ins:
        _check_reference(settings, task.config)
    prompts = task.training_prompts()
    held_out = {} if settings.eval_interval == 0 else task.held_out_prompts()
    report = check_model(settings, task.config, layout, prompts.longest, here=here)
    report[1:1] = _describe_data(settings, prompts, held_out)
    report += [("Run", str(run_dir)), *(("Warning", text) for text in _warnings(settings, layout))]
    report += [("Stood in", note) for note in (stand_ins.notes if stand_ins else ())]
    unchecked = {
        f"that the cluster has {plural(layout.gpus, 'GPU')}": not running and layout.gpus > gpus,
        "the packages installed where the job will run": not here,
        "the model's weights": not here,
        "--ref-load": stand_ins and settings.needs_reference and settings.ref_load,
        "the run directory, and any checkpoint in it": elsewhere,
    }
    if any(unchecked.values()):
        report.append(("Not checked", "; ".join(what for what, applies in unchecked.items() if applies)))
    return Plan(settings, task, prompts, held_out, run_dir, report)


def format_report(report: Report) -> str:
    return "\n".join(f"{heading:14} {text}" for heading, text in report)
