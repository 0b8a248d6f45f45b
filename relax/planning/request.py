"""What `relax plan` is asked, checked and completed."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from relax.backends import models
from relax.backends.media import processor_of
from relax.backends.megatron.families import for_megatron
from relax.backends.sglang.check import check_model as check_sglang_model
from relax.backends.sglang.command import passed_through
from relax.config.section import flag
from relax.config.settings import Settings
from relax.errors import UsageError, suggestion
from relax.planning.search import Proposal, Search, fewest_that_fit, propose
from relax.planning.step_time import Clock, Hardware
from relax.preflight.algorithm import check_algorithm
from relax.preflight.checks import check_model
from relax.preflight.memory.choices import Changes, as_flags
from relax.preflight.memory.job import USABLE_BYTES_PER_GB, Job
from relax.preflight.script import shipped_shapes
from relax.training.layout import USUAL_GPUS_PER_NODE, Layout, plural

PROMPT_TOKENS = 2048
"""Without --rollout-max-prompt-len."""
LAYOUT_SETTINGS = re.compile(
    "parallel|^decoder_|^recompute_|checkpointing$|offload$|^colocate$|^max_tokens_per_gpu$|^rollout_num_gpus_per_engine$"
)
# Settings that a plan cannot work with, and why.
REFUSED = {
    "resource": "it is what the plan chooses. Give --gpus, and --colocate or --no-colocate if that is settled",
    **dict.fromkeys(
        ("genrm_model_path", "reward_model"),
        "the plan places only the trainer and the engines. Leave that model's GPUs out of --gpus",
    ),
    **dict.fromkeys(
        ("sglang_urls", "in_process", "debug_rollout_only", "skip_memory_check"),
        "the plan lays out a trainer and its own engines on a cluster, within the GPUs' memory",
    ),
}


def model_config(name: str, trust_remote_code: bool) -> Any:
    """`name` is a folder, a config.json, a shape in scripts/models, or a name on the hub."""
    path, shapes = Path(name).expanduser(), shipped_shapes()
    if not path.exists() and (shape := shapes.get(name.rpartition("/")[2].lower())) and not name.startswith(("/", ".")):
        path = shape
    elif not path.exists() and "/" not in name:
        hint = suggestion(name.lower(), shapes)
        raise UsageError(f"{name} is not a model's folder, a config.json, or a hub name such as Qwen/Qwen3-4B.{hint}")
    config = models.load_config(str(path) if path.exists() else name, trust_remote_code)
    models.refuse_unless_causal(config, name)
    for key in ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads"):
        if isinstance(size := getattr(config.get_text_config(), key, None), int) and size < 1:
            raise UsageError(f"the config of {name} has {key} {size}, which must be at least 1.")
    return config


def _back_ends(settings: Settings, config: Any) -> Changes:
    """Megatron and SGLang, where they take the model and the user has not chosen."""
    choices = {
        "train_backend": ("megatron", lambda: for_megatron(config)),
        "rollout_backend": ("sglang", lambda: check_sglang_model(settings, config, 1)),
    }
    chosen = {}
    for name, (backend, check) in list(choices.items())[: 1 + settings.samples_responses]:
        chosen[name] = getattr(settings, name) if name in settings.model_fields_set else backend
        try:
            if chosen[name] == backend:
                check()
        except UsageError:
            if name in settings.model_fields_set:
                raise
            chosen[name] = "torch"
    return chosen


def make_search(settings: Settings, config: Any, hardware: Hardware, mean_response: float | None) -> Search:
    for name, reason in REFUSED.items():
        if getattr(settings, name):
            raise UsageError(f"relax plan does not take {flag(name)}: {reason}.")
    if not settings.gpu_memory_gb:
        raise UsageError("give the memory of one GPU, such as --gpu-memory-gb 80.")
    capacity = settings.gpu_memory_gb * USABLE_BYTES_PER_GB
    given, settings = frozenset(settings.model_fields_set), settings.replace(**_back_ends(settings, config))
    if not settings.algorithm_spec.use_rollout:
        settings = settings.replace(n_samples_per_prompt=1 + (settings.algorithm_spec.schemas[0] == "pairs"))
    check_algorithm(settings, config)
    if settings.multimodal_keys:
        processor_of(config, settings, None)  # It refuses media that the model cannot take.
    layout = Layout(1, True, 0, 0, False, 1, gpus_per_node=settings.gpus_per_node or USUAL_GPUS_PER_NODE)
    job = Job.of(settings, config, layout, settings.rollout_max_prompt_len or PROMPT_TOKENS)
    if mean_response and mean_response > job.response:
        raise UsageError(f"--mean-response-len {mean_response:g} is above the longest response, of {job.response}.")
    clock = Clock(job, hardware, job.prompt / 2, mean_response or math.ceil(job.response / 2))
    return Search(replace(job.with_other_models(), counted=True), given, capacity, clock)


def _given_layout(search: Search) -> Changes:
    settings = search.job.settings
    given = {name: value for name, value in settings if name in search.given and LAYOUT_SETTINGS.search(name)}
    return given | ({"sglang_args": flags} if (flags := passed_through(settings)) else {})


def proposals(search: Search, gpus: int, count: int) -> list[Proposal]:
    """Each has passed the checks of `relax check` that need no data. Raises UsageError if there is none."""
    settings, config = search.job.settings, search.job.shape.config
    if not (found := propose(search, gpus, count)):
        more = fewest_that_fit(search, gpus)
        advice = f"About {more} would do. Or try" if more else "Try"
        kept = f" with {flags}" if (flags := as_flags(_given_layout(search))) else ""
        on_one_gpu = settings.samples_responses and settings.rollout_backend == "torch" and not more
        raise UsageError(
            f"no layout{kept} fits {plural(gpus, 'GPU')} of {settings.gpu_memory_gb:g} GB. {advice} shorter sequences"
            f"{' or --lora-rank' * (not settings.lora_rank)}{', or leave that to the plan' * bool(kept)}."
            + " The engine is the torch one, which must hold the whole model on one GPU."
            * on_one_gpu
        )
    for proposal in found:
        check_model(settings.replace(**proposal.changes), config, proposal.job.layout, search.job.prompt, here=False)
    names = ("train_backend", "rollout_backend")[: 1 + settings.samples_responses]
    back_ends = {name: getattr(settings, name) for name in names}
    return [proposal._replace(changes=back_ends | _given_layout(search) | proposal.changes) for proposal in found]
