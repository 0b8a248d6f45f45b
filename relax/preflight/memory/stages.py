"""What a GPU must hold in each stage of a step: training, rollout, weight sync and scoring."""

import math
from typing import NamedTuple

from relax.backends import sizes
from relax.backends.megatron.blocks import LatentAttention
from relax.backends.models import context_length
from relax.backends.sglang.command import COLOCATED_FRACTION, attention_replicas, passed_through
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.preflight.memory.job import GIB, Job, Parts, Shape
from relax.preflight.memory.trainer import Trainer

# Allowances for what is no tensor of ours. They have not been measured.
CUDA_CONTEXT, NCCL_BUFFERS, ENGINE_WORKSPACE = 1 * GIB, 1.5 * GIB, 2 * GIB
# About what SGLang chooses by itself, and the share of the free memory that the torch engine's cache takes.
SGLANG_FRACTION, TORCH_CACHE_SHARE = 0.83, 0.7
# Above this share of its limit, fragmentation or uneven routing may sink a stage.
CLOSE = 0.9
FRACTION = "mem-fraction-static"
# What a job that is about to start is refused for. The rest depends on the data and the kernels.
CERTAIN = ("weights", "gradients", "optimizer", "reference", "critic")


class Stage(NamedTuple):
    name: str
    parts: Parts
    limit: float
    limited_by: str = ""
    """What makes the limit less than the whole GPU."""

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def fits(self, share: float = 1.0) -> bool:
        return self.total <= share * self.limit

    def __str__(self) -> str:
        parts = " + ".join(f"{name} {size / GIB:.1f}" for name, size in self.parts.items() if size >= 0.05 * GIB)
        limit = f" of the {self.limit / GIB:.1f} that {self.limited_by} leaves" if self.limited_by else ""
        return f"{self.name}: {self.total / GIB:.1f} GiB{limit}" + f" = {parts}" * bool(parts)


class Engine(NamedTuple):
    """The bytes on each of an engine's devices."""

    weights: float
    token: float
    """Of the KV cache."""
    pool: float
    """For the weights and the cache together."""


def _runtime(gpus: int) -> float:
    return CUDA_CONTEXT + NCCL_BUFFERS * (gpus > 1)


def _server_number(settings: Settings, name: str) -> float | None:
    if name not in (flags := passed_through(settings)):
        return None
    try:
        (number,) = map(float, flags[name])
    except ValueError:
        number = math.nan
    if not 0 < number <= (1 if name == FRACTION else 1 << 40):
        wanted = "a share above 0 and up to 1" if name == FRACTION else "a positive number"
        raise UsageError(f"--sglang-{name} takes {wanted}, but got {' '.join(flags[name])!r}.")
    return number


def memory_fraction(settings: Settings, colocate: bool) -> float:
    return _server_number(settings, FRACTION) or (COLOCATED_FRACTION if colocate else SGLANG_FRACTION)


def engine_memory(settings: Settings, shape: Shape, gpus: int, free: float, *, colocate: bool = False) -> Engine:
    """`free`: what other processes leave of a device."""
    ranks, width, model = max(gpus, 1), sizes.value_bytes(settings, gpus > 0), shape.architecture
    free = max(free - _runtime(gpus), 0)
    if settings.rollout_backend == "torch":
        weights: float = width * shape.parameters
        cache = TORCH_CACHE_SHARE * max(free - weights, 0)
        pool = min(weights + (1e9 * (settings.engine_max_cache_gb or 0) or cache), free)
        return Engine(weights, width * sizes.cached_values(shape.config, latent=False), pool)
    flags, attention_ranks = passed_through(settings), max(ranks / attention_replicas(settings), 1)
    weights, token = shape.parameters / ranks, 0.0
    for layer, count in shape.counts:
        unsplit, mixer = model.unsplit_parameters(layer), layer.mixer
        weights += count * (
            unsplit * (1 - 1 / ranks) + mixer.parameters(model.hidden) * (1 / attention_ranks - 1 / ranks)
        )
        # Every rank holds the latents, and at least one key-value head.
        heads = 1 if isinstance(mixer, LatentAttention) else getattr(mixer, "kv_heads", 1)
        token += count * mixer.cached_values / min(attention_ranks, heads)
    cache_width = 1 if "fp8" in "".join(flags.get("kv-cache-dtype", [])) else width
    return Engine(width * weights, cache_width * token, memory_fraction(settings, colocate) * free)


def policy_engine(job: Job, capacity: float) -> Engine:
    layout = job.layout
    free = capacity - _runtime(layout.ranks) * layout.colocate
    return engine_memory(job.settings, job.shape, layout.gpus_per_engine, free, colocate=layout.colocate)


def _sync_parts(job: Job) -> Parts:
    """Every trainer rank makes each tensor whole, while the one before it is still held.

    A layer's experts are two tensors, unless Megatron sends them to SGLang a few at a time.
    """
    settings, shape, experts = job.settings, job.shape, job.shape.architecture.experts
    stack = experts.count * experts.expert_parameters(shape.hidden) if experts else 0
    in_one_piece = experts and (experts.stacked or settings.rollout_backend == "torch")
    largest = max(shape.embedding, 2 / 3 * stack)
    if settings.train_backend == "megatron":
        part = max(sizes.GATHERED_VALUES, 2 * shape.hidden * experts.width) if experts else 0
        gathered: float = job.width * max(shape.embedding, stack if in_one_piece else min(stack, 2 * part))
    else:
        gathered = (8 + job.width) * largest * (job.layout.ranks > 1)  # The fp32 shards, joined, and then converted.
    bucket = max(settings.weight_sync_bucket_mb * 2**20, job.width * (largest if in_one_piece else shape.embedding))
    return {"gathered weights": gathered, "buckets": 2 * bucket * (settings.weight_sync != "disk")}


def trainer_stages(job: Job, trainer: Trainer, capacity: float) -> list[Stage]:
    layout = job.layout
    runtime = {"CUDA and NCCL": _runtime(layout.ranks) + _runtime(layout.gpus_per_engine) * layout.colocate}
    stages = [Stage("training", trainer.state | trainer.passing | runtime, capacity)]
    if layout.engines and not layout.colocate:
        stages.append(Stage("weight sync, on a trainer GPU", trainer.state | _sync_parts(job) | runtime, capacity))
    return stages


def _serving(name: str, settings: Settings, engine: Engine, tokens: int, limit: str) -> Stage:
    parts = {"weights": engine.weights, f"KV cache of {tokens:,} tokens": engine.token * tokens}
    return Stage(name, parts, engine.pool, limit if settings.rollout_backend == "sglang" else "the cache's limit")


def engine_stages(job: Job, capacity: float) -> list[Stage]:
    """The cache must hold at least one sequence, and then takes all that it may."""
    settings, layout = job.settings, job.layout
    if not (layout.engines and layout.gpus_per_engine):
        return []
    engine, fraction = policy_engine(job, capacity), memory_fraction(settings, layout.colocate)
    evaluates = settings.eval_prompt_data and settings.eval_interval != 0
    tokens = job.prompt + max(job.response, (settings.eval_max_response_len or 0) if evaluates else 0)
    stages = [_serving("rollout", settings, engine, tokens, f"--sglang-{FRACTION} {fraction:g}")]
    # The torch engine makes its cache after the first sync, from what is then free.
    held = {"weights and KV cache": max(engine.weights, engine.pool * (settings.rollout_backend == "sglang"))}
    held |= {"engine's workspace": ENGINE_WORKSPACE}
    runtime = {"CUDA and NCCL": _runtime(layout.gpus_per_engine) + _runtime(layout.ranks) * layout.colocate}
    sync = _sync_parts(job) if layout.colocate else {"bucket": _sync_parts(job)["buckets"] / 2}
    name = "weight sync" if layout.colocate else "weight sync, on an engine GPU"
    return [*stages, Stage(name, held | sync | runtime, capacity)]


def _stored_share(shape: Shape, width: int) -> float:
    """A judge stays quantized."""
    quantization = getattr(shape.config, "quantization_config", None)
    return (1 if "fp8" in str(quantization) else 0.5) / width if quantization else 1


def scoring_stages(job: Job, capacity: float) -> list[Stage]:
    """Of the judge and the reward model, where their configs are at hand."""
    stages, width = [], sizes.value_bytes(job.settings, on_gpu=True)
    for role, _, gpus in job.layout.served:
        shape = job.others.get("genrm_model_path" if role == "genrm" else role)
        if shape and gpus and role == "genrm":
            own = job.settings.for_judge()
            engine = engine_memory(own, shape, gpus, capacity)
            engine = engine._replace(weights=engine.weights * _stored_share(shape, width))
            context = _server_number(own, "context-length") or context_length(shape.config)
            tokens = int(min(job.longest + own.rollout_max_response_len, context))
            limit = f"its mem_fraction_static {memory_fraction(own, False):g}"
            stages.append(_serving("judge", own, engine, tokens, limit))
        elif shape and gpus:
            layer = sizes.activation_values(shape.config, recompute=False) / len(shape.layers)
            parts = {"weights": width * shape.parameters, "activations": width * layer * job.longest}
            stages.append(Stage("reward model", parts | {"CUDA": CUDA_CONTEXT}, capacity))
    return stages
