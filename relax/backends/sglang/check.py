"""Preflight of the SGLang engine. It starts no server and imports neither torch nor SGLang."""

from __future__ import annotations

import subprocess
from typing import TYPE_CHECKING

from relax.backends import versions
from relax.backends.megatron.blocks import Attention, DeltaNet
from relax.backends.megatron.families import describe, families
from relax.backends.models import deep_stack_levels
from relax.backends.quantization import unreadable_quantization
from relax.backends.sglang.command import attention_replicas, interpreter, passed_through
from relax.config.settings import Settings
from relax.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

OLDEST = (0, 5, 23)
# Besides the families: the model types whose checkpoints name experts as mlp.experts.N.gate_proj, and so on.
OTHER_MOE_TYPES = ("qwen2_moe", "olmoe", "deepseek_v2")
NO_MEDIA_WHEN_ATTACHED = "--sglang-urls cannot take media: a stock server keeps their embeddings across an update."

_ASK_VERSION = "import importlib.metadata as m; print(next((d.version for d in m.distributions(name='sglang')), ''))"


def check_sglang(
    settings: Settings, num_gpus: int, *, installed: bool = True, config: PreTrainedConfig | None = None
) -> str:
    """Describes an engine of `num_gpus` GPUs (0 for the CPU), or raises UsageError.

    `installed=False` skips looking for SGLang, for a job that will run elsewhere. With the model's `config`, the model
    is checked too.
    """
    flags = passed_through(settings)
    if config is not None:
        check_model(settings, config, 1 if settings.sglang_urls else max(num_gpus, 1))
        if not (num_gpus or settings.sglang_urls) and (layers := _needs_kernels(config)):
            raise UsageError(f"SGLang cannot run {layers} on a CPU. Use --rollout-backend torch.")
    if settings.sglang_urls and settings.multimodal_keys:
        raise UsageError(NO_MEDIA_WHEN_ATTACHED)
    if settings.sglang_urls:
        return f"SGLang, attached to {', '.join(settings.sglang_urls)}"
    for name in ("context-length", "max-total-tokens"):
        limit = "".join(flags.get(name, []))
        if limit.isdecimal() and int(limit) <= settings.longest_response:
            raise UsageError(
                f"--sglang-{name} {limit} cannot hold a prompt and a response of "
                f"--rollout-max-response-len {settings.longest_response}."
            )
    where = f"{num_gpus} GPU{'s' * (num_gpus > 1)} an engine" if num_gpus else "on the CPU"
    if not installed:
        return f"SGLang, {where}"
    device = "cuda" if num_gpus else "cpu"
    line = f"SGLang {installed_version(settings, device)} ({interpreter(settings, device)}), {where}"
    ours, theirs = (versions.nccl_version(), servers_nccl(settings)) if num_gpus else (None, None)
    if ours and theirs and ours != theirs:
        line += (
            f". It has NCCL {theirs} and the trainer {ours}, which cannot be peers, so weights go through host memory. "
            "For full speed, install the newer version in both environments"
        )
    return line


def servers_nccl(settings: Settings) -> str | None:
    command = [interpreter(settings, "cuda"), "-P", versions.__file__]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.strip() or None


def installed_version(settings: Settings, device: str) -> str:
    python = interpreter(settings, device)
    try:
        answer = subprocess.run([python, "-c", _ASK_VERSION], capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UsageError(f"--sglang-python {python} cannot be run: {error.strerror}.") from None
    version = answer.stdout.strip() if answer.returncode == 0 else ""
    if device == "cpu":
        remedy = "For the CPU, run scripts/setup-sglang-cpu.sh in a checkout of Relax"
    else:
        remedy = (
            "Run pip install '.[sglang]' in the Relax checkout, or for images give SGLang an environment of its own"
        )
    remedy += ", or name an interpreter that has it with --sglang-python."
    if not version:
        raise UsageError(f"--rollout-backend sglang needs SGLang, which {python} lacks. {remedy}")
    release = tuple(int(part) for part in version.split(".")[:3] if part.isdecimal())
    if (0, 0, 0) < release < OLDEST:  # A build from source calls itself 0.0.0.
        raise UsageError(f"{python} has SGLang {version}, but Relax needs {'.'.join(map(str, OLDEST))}. {remedy}")
    return version


def _needs_kernels(config: PreTrainedConfig) -> str | None:
    """The kind of layer, if the model has one, that SGLang has no plain torch for."""
    if not (model := describe(config)):
        return None
    attention = model.first(Attention)
    return "delta nets" if model.first(DeltaNet) else "attention sinks" if attention and attention.sinks else None


def _fault(settings: Settings, config: PreTrainedConfig) -> str | None:
    """What SGLang would do otherwise than the trainer."""
    kind = config.get_text_config().model_type
    if config.model_type == "idefics3":
        return "SGLang cannot take the images of a SmolVLM (idefics3) model"
    if not (model := describe(config)):
        has_experts = getattr(config.get_text_config(), "num_experts_per_tok", None)
        known = not has_experts or kind in (*OTHER_MOE_TYPES, *families())
        return None if known else f"Relax cannot send the experts of a {kind} model to SGLang"
    family = families()[config.model_type]
    if model.tied and not family.sglang_ties:
        return f"SGLang does not tie the embeddings of a {kind} model, so its head would never be loaded"
    if (experts := model.experts) and experts.transposed and model.hidden in (experts.width, 2 * experts.width):
        return f"SGLang and transformers read the square experts of this {kind} model in opposite ways"
    if experts and settings.may_have_media and (levels := deep_stack_levels(config)) not in (0, 3):
        return f"SGLang takes three levels of deep-stack features for a {kind} model, and this one has {levels}"
    if not family.sglang_slides and settings.may_outgrow(model.window):
        return (
            f"SGLang ignores the sliding window of a {kind} model, so it would sample from another policy after "
            f"{model.window} tokens. Keep --rollout-max-prompt-len plus a response, and any episode, within that"
        )
    return None


def check_model(settings: Settings, config: PreTrainedConfig, ranks: int, *, updated: bool = True) -> None:
    """`updated`: it serves the policy, and not a judge."""
    text, replicas = config.get_text_config(), 1 if settings.sglang_urls else attention_replicas(settings)
    if updated and (fault := _fault(settings, config)):
        raise UsageError(f"{fault}. --rollout-backend torch can run it.")
    if updated and (quantization := unreadable_quantization(config)):
        raise UsageError(f"Relax cannot update a model with {quantization} in SGLang. Start from unquantized weights.")
    if not (heads := getattr(text, "num_attention_heads", None)):
        raise UsageError(f"Relax cannot run {config.model_type}, which has no attention heads, in SGLang.")
    groups = getattr(text, "num_key_value_heads", None) or heads
    sizes = [size for size in range(1, heads + 1) if heads % size == 0 and not (groups % size and size % groups)]
    if (model := describe(config)) and (delta_net := model.first(DeltaNet)):
        sizes = [size for size in sizes if delta_net.key_heads % size == 0]
    if replicas > 1 and model and not families()[config.model_type].sglang_dp_attention:
        raise UsageError(
            f"SGLang has no data-parallel attention for a {text.model_type} model. Leave its flags out, and for more "
            "engines give a smaller --rollout-num-gpus-per-engine."
        )
    if ranks not in (sizes := [size * replicas for size in sizes]):
        split = f", in {replicas} groups for data-parallel attention," * (replicas > 1)
        raise UsageError(
            f"--rollout-num-gpus-per-engine {ranks}{split} does not divide the model's {heads} attention heads and "
            f"{groups} key-value heads. These would: {', '.join(map(str, sizes))}."
        )
