"""Says how much memory a job takes, and refuses one that cannot fit its GPUs."""

import math
from dataclasses import replace
from typing import Any

import psutil

from relax.backends.megatron.families import describe
from relax.config.section import flag
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.preflight.environment import local_gpus
from relax.preflight.memory.choices import as_flags, engines_fit, has_a_valid_layout, smallest_change
from relax.preflight.memory.job import GIB, USABLE_BYTES_PER_GB, Job
from relax.preflight.memory.stages import (
    CERTAIN,
    CLOSE,
    FRACTION,
    Stage,
    engine_stages,
    memory_fraction,
    policy_engine,
    scoring_stages,
    trainer_stages,
)
from relax.preflight.memory.trainer import Trainer, host_bytes, trainer_memory
from relax.training.layout import Layout, plan_layout, plural
from relax.training.plan import Report

# Python, torch and transformers in one process, before any tensor.
PROCESS_BYTES = 0.45e9


def local_gpu_bytes() -> float | None:
    """Of this machine's largest GPU."""
    if not (count := local_gpus()):
        return None
    import torch

    return max(torch.cuda.get_device_properties(index).total_memory for index in range(count))


def all_stages(job: Job, trainer: Trainer | None, capacity: float) -> list[Stage]:
    stages = trainer_stages(job, trainer, capacity) if trainer and job.layout.trainer_on_gpu else []
    return stages + engine_stages(job, capacity) + scoring_stages(job, capacity)


def activations_basis(job: Job, trainer: Trainer) -> str:
    """What the figure for activations rests on."""
    basis = f"passes of {trainer.tokens:,} tokens a GPU, for sequences of up to {job.longest:,}. Activations are "
    if trainer.counted:
        return basis + "counted by running each kind of layer on the CPU"
    without_megatron = job.settings.train_backend == "megatron" and job.counted
    return basis + "a rough guess from the layers' widths" + ". With megatron-core they are counted" * without_megatron


def host_note(job: Job) -> list[str]:
    """No line if the trainer leaves less than a GiB there."""
    size = host_bytes(job) / GIB
    return [f"host: up to {size:,.0f} GiB of each trainer node's own memory, which is not checked"] * (size >= 1)


def _summary(job: Job, trainer: Trainer | None) -> Report:
    """Needs no GPU's size. For a job on the CPU, it warns if this machine is too small."""
    settings, layout, figures, host = job.settings, job.layout, [], 0.0
    if trainer:
        size = trainer.total + PROCESS_BYTES * (not layout.trainer_on_gpu)
        figures.append(f"{size / GIB:.1f} GiB a trainer {'GPU' if layout.trainer_on_gpu else 'rank'}")
        host += size * layout.ranks
    if layout.engines and not settings.sglang_urls:
        engine = policy_engine(job, math.inf)
        size = engine.weights + PROCESS_BYTES * (not layout.gpus_per_engine)
        samples = min(settings.samples_per_step / layout.engines, settings.engine_max_running_samples)
        cache = f"up to {samples * job.longest * engine.token / GIB:.1f} GiB of KV cache"
        figures.append(f"{size / GIB:.1f} GiB an engine {'GPU' if layout.gpus_per_engine else 'process'}, and {cache}")
        host += size * layout.engines
    report = [("Memory", f"about {'; '.join(figures)}")] if figures else []
    if not layout.gpus and host > (total := psutil.virtual_memory().total):
        report.append(("Warning", f"this machine has {total / GIB:.0f} GiB. Try a lower --max-tokens-per-gpu"))
    return report


def _certainly_overflows(job: Job, stage: Stage, capacity: float) -> bool:
    """Only a known family's parameters are counted exactly, and SGLang may choose a larger share than we guess."""
    shape = job.others.get({"judge": "genrm_model_path", "reward model": "reward_model"}.get(stage.name, ""), job.shape)
    stated = stage.name == "rollout" and FRACTION in job.settings.sglang_args
    certain = sum(size for name, size in stage.parts.items() if name in CERTAIN)
    limit = capacity * (memory_fraction(job.settings, job.layout.colocate) if stated else 1)
    return bool(shape and describe(shape.config)) and certain > limit


def _advice(job: Job, capacity: float) -> str:
    if changes := smallest_change(job, capacity):
        return f"The smallest change that would fit: {as_flags(changes)}"
    advice = "No change of layout would fit. Try shorter sequences, --lora-rank, or larger GPUs."
    if job.settings.rollout_backend == "torch" and not engines_fit(job, capacity):
        return f"{advice} With --rollout-backend sglang, an engine can have several GPUs."
    return advice


def _verdict(job: Job, capacity: float, gpu: str, running: bool) -> Report:
    job = replace(job.with_other_models(), counted=not running)
    trainer = trainer_memory(job) if job.layout.ranks else None
    stages, report = all_stages(job, trainer, capacity), _summary(job, trainer)
    lines = [
        *map(str, stages),
        *host_note(job),
        *([f"That is for {activations_basis(job, trainer)}"] if trainer else []),
    ]
    over = [stage for stage in stages if not stage.fits()]
    refused = [stage for stage in over if not running or _certainly_overflows(job, stage, capacity)]
    if refused and not job.settings.skip_memory_check:
        raise UsageError(
            f"the job cannot fit {gpu}, in {'; '.join(stage.name for stage in refused)}:"
            + "".join(f"\n  {line}" for line in lines)
            + f"\n{_advice(job, capacity)}\n--skip-memory-check overrules this."
        )
    report += [("Memory", line) for line in ([] if running else [f"on {gpu}:", *lines])]
    for stage in (stage for stage in stages if not stage.fits(CLOSE)):
        outcome = "is close to its limit" if stage.fits() else "probably does not fit"
        report.append(("Warning", f"{stage.name} {outcome}: {stage.total / GIB:.1f} of {stage.limit / GIB:.1f} GiB"))
    for name in ("genrm_model_path", "reward_model"):
        if name in job.others and not job.others[name]:
            report.append(("Note", f"the memory of {flag(name)} is not checked, since its config is not at hand"))
    return report


def _on_stated_gpus(job: Job, size: float, running: bool) -> Report:
    capacity = size * USABLE_BYTES_PER_GB
    gpu = f"a GPU of {size:g} GB, which has {capacity / GIB:.1f} GiB"
    if job.layout.gpus:
        return _verdict(job, capacity, gpu, running)
    if running or job.settings.resource:
        reason = "this job runs on the CPU" if running else "--resource gives no role a GPU"
        return [*_rough_summary(job), ("Warning", f"--gpu-memory-gb has nothing to check, since {reason}")]
    # Without --resource, the same job takes GPUs on a machine that has them.
    job = replace(job, layout=plan_layout(job.settings, 1))
    note = f"this job has no --resource, so its memory is for the fewest GPUs that it could take: {job.layout}"
    return [("Note", note), *_verdict(job, capacity, f"{gpu} ({plural(job.layout.gpus, 'GPU')} in all)", running)]


def _rough_summary(job: Job) -> Report:
    return _summary(job, trainer_memory(job) if job.layout.ranks else None)


def check_memory(
    settings: Settings, config: Any, layout: Layout, prompt_tokens: int, *, here: bool, running: bool
) -> Report:
    """`here`: the job would run on this machine. `running`: it is about to start, and no layer is run for it."""
    # The prompts of a job for another machine may have been made up.
    limit = max(each.rollout_max_prompt_len or 0 for each in settings.variants())
    prompt_tokens = prompt_tokens if here else max(prompt_tokens, limit)
    job = Job.of(settings, config, layout, prompt_tokens)
    if not has_a_valid_layout(job):
        return []  # The layout's own check reports it.
    if settings.gpu_memory_gb:
        note = (
            f"memory is for prompts of up to {prompt_tokens:,} tokens. For longer ones, give --rollout-max-prompt-len"
        )
        return _on_stated_gpus(job, settings.gpu_memory_gb, running) + [("Note", note)] * (not (here or limit))
    if layout.gpus and here and (found := local_gpu_bytes()):
        gpu = f"this machine's GPUs of {found / GIB:.1f} GiB (for others, give --gpu-memory-gb)"
        return _verdict(job, found, gpu, running)
    hint = ("Memory", "that is a rough guess. --gpu-memory-gb N counts it, and says whether the job fits")
    return _rough_summary(job) + [hint] * bool(layout.gpus and not running)
