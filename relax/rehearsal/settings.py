"""The settings of the shrunken job."""

from pathlib import Path
from typing import Any

from relax.config.asynchrony import FaultSettings
from relax.config.core import CheckpointSettings
from relax.config.debugging import DebugSettings
from relax.config.doctor import DoctorSettings
from relax.config.judge import JudgeSettings
from relax.config.megatron import MegatronSettings
from relax.config.megatron_shape import ShapeSettings
from relax.config.recording import RecordingSettings
from relax.config.rewards import MODEL_REWARDS
from relax.config.settings import Settings
from relax.config.sglang import SGLangSettings
from relax.config.sources import Entry
from relax.training.layout import Layout

SAVED_STEP, LAST_STEP = 2, 3
PROMPTS, RESPONSES, RESPONSE_TOKENS = 4, 4, 16
LEARNING_RATE = 1e-3
"""High enough that one missed weight update shows as a large log-prob gap."""
RANKS_WORTH_REPLICATING = 2
"""Each rank is a process that takes seconds to start, so a larger layout is rehearsed without data parallelism."""

PARALLEL_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)
# Whole sections go back to their defaults, so that a tracker or a folder which is added later stays untouched too.
SECTIONS_RESET = (
    CheckpointSettings,
    DebugSettings,
    RecordingSettings,
    SGLangSettings,
    ShapeSettings,
    FaultSettings,
    DoctorSettings,
    JudgeSettings,
)
ALSO_RESET = (
    "ref_load",
    "colocate",
    "kernels",
    "rollout_num_gpus_per_engine",
    "cpu_threads",
    "engine_max_cache_gb",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "recompute_num_layers",
    "log_probs_max_tokens_per_gpu",
    "lr_warmup_iters",
    "lr_warmup_fraction",
    "min_lr",
    "weight_decay",  # It would move weights that no gradient reaches.
    "num_epoch",
    "critic_load",
    "critic_lr",
    "critic_lr_warmup_iters",
    "num_critic_only_steps",
    "sft_lr",
    "sft_batch_size",
    "profile_step_start",
    "profile_step_end",
)


def data_parallel_size(settings: MegatronSettings, ranks: int) -> int:
    sizes = settings.tensor_model_parallel_size, settings.pipeline_model_parallel_size, settings.context_parallel_size
    return ranks // (sizes[0] * sizes[1] * sizes[2])


def _placement(job: Settings, layout: Layout, cap: int, keep_engine: bool) -> dict[str, Any]:
    sizes = {name: min(size, cap) for name in PARALLEL_SIZES if (size := getattr(job, name))}
    capped = MegatronSettings.model_validate(sizes)
    ranks = capped.model_parallel_ranks
    replicated = data_parallel_size(job, layout.ranks) > 1 and data_parallel_size(capped, ranks) == 1
    if replicated and cap > 1 and ranks <= max(cap, RANKS_WORTH_REPLICATING):
        ranks *= 2
    apart = layout.gpus > 0 and not layout.colocate  # Such a job broadcasts its weights.
    return sizes | {
        "resource": {"actor": (ranks, 0), "rollout": (1, 0)}
        | ({"critic": (1, 0)} if job.algorithm_spec.use_critic else {}),
        "ray_address": None if job.in_process else "local",
        "rollout_backend": job.rollout_backend if keep_engine else "torch",
        "sglang_python": job.sglang_python,
        "weight_sync": "collective" if apart and job.weight_sync == "auto" else job.weight_sync,
    }


def _sizes(job: Settings, longest_prompt: int) -> dict[str, Any]:
    prompts, responses = min(job.rollout_batch_size, PROMPTS), min(job.n_samples_per_prompt, RESPONSES)
    tokens, samples = min(job.longest_response, RESPONSE_TOKENS), prompts * responses
    passes_hold = samples if job.optimizer_in_backward else 2  # Several passes an update, where that is possible.
    return {
        "num_rollout": LAST_STEP,
        "rollout_batch_size": prompts,
        "n_samples_per_prompt": responses,
        "global_batch_size": samples // 2 if job.updates_per_step > 1 and samples % 2 == 0 else samples,
        "over_sampling_batch_size": prompts + ((job.over_sampling_batch_size or 0) > job.rollout_batch_size),
        "rollout_max_response_len": tokens,
        "max_tokens_per_gpu": min(job.pass_tokens, passes_hold * (longest_prompt + tokens)),
        "n_samples_per_eval_prompt": min(job.n_samples_per_eval_prompt, 2),
        "eval_max_response_len": tokens,
        "eval_interval": 0 if job.eval_interval == 0 else None,
    }


def _without_models(job: Settings) -> dict[str, Any]:
    """A tiny random judge would give no verdict, so a rule takes the place of each reward that a model gives."""
    terms = job.reward_terms()
    ours: dict[str, Any] = {"eval_rm_type": None} if job.eval_rm_type in MODEL_REWARDS else {}
    if terms.keys() & set(MODEL_REWARDS):
        rules = {name: weight for name, weight in terms.items() if name not in MODEL_REWARDS}
        ours |= {"rm_type": None, "rm_weights": rules or {"format": 1.0}}
    return ours


def _entries(job: Settings) -> dict[str, Any]:
    """The sources and the held-out sets, with their own sizes and rewards shrunk as the run's are."""

    def shrunk(entry: Any, own: Settings) -> Any:
        if not isinstance(entry, Entry):
            return entry
        limits = dict.fromkeys(("rollout_max_response_len", "eval_max_response_len"), RESPONSE_TOKENS)
        limits["n_samples_per_eval_prompt"] = 2
        changes = {
            name: min(getattr(own, name) or most, most) for name, most in limits.items() if name in entry.changes
        }
        rules = {name: value for name, value in _without_models(own).items() if name != "eval_rm_type"}
        return entry.changed(**changes | rules | ({"custom_rm_path": own.custom_rm_path} if rules else {}))

    sources, sets = job.by_source(), job.by_held_out_set()
    return {
        "prompt_data": [shrunk(source, sources[source.name]) for source in job.sources] or job.prompt_data,
        "eval_prompt_data": {name: shrunk(entry, sets[name]) for name, entry in job.eval_prompt_data.items()},
    }


def shrink_settings(
    job: Settings, layout: Layout, folder: Path, longest_prompt: int, cap: int, keep_engine: bool
) -> Settings:
    reset = {*ALSO_RESET, *(name for section in SECTIONS_RESET for name in section.model_fields)}
    kept = {name: getattr(job, name) for name in job.model_fields_set - reset}
    ours: dict[str, Any] = {
        "hf_checkpoint": str(folder / "model"),
        "run_dir": str(folder / "run"),
        "save_interval": SAVED_STEP,
        "record_samples": "all",
        "dtype": "float32",
        "lr": LEARNING_RATE,
        "rm_workers": 1,
        "dynamic_sampling_filter_path": None,  # `TieBreaker` calls it, and overrules it.
        "sft_warmup_steps": min(job.sft_warmup_steps, 1),
        "teacher_load": job.teacher_load and str(folder / "teacher"),
        # A rehearsal must report the faults that a long run would tolerate.
        "rm_max_fault_share": kept.get("rm_max_fault_share", 0),
        "max_restarts": 0,
        "max_engine_replacements": 0,
        "startup_timeout": 600,
        "stall_timeout": 600,
    }
    kept |= _placement(job, layout, cap, keep_engine) | _sizes(job, longest_prompt)
    return Settings(**kept | _without_models(job) | _entries(job) | ours)
