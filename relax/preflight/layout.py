"""How many processes each role gets, and on how many GPUs."""

import math
from dataclasses import dataclass

from relax.config.settings import Settings
from relax.errors import UsageError


@dataclass(frozen=True)
class Layout:
    ranks: int
    trainer_on_gpu: bool
    """Each rank then has one."""
    engines: int
    gpus_per_engine: int
    colocate: bool
    block: int
    """The trainer's GPUs are reserved in blocks of this many, each on one node."""

    @property
    def gpus(self) -> int:
        return self.ranks * self.trainer_on_gpu + (0 if self.colocate else self.engines * self.gpus_per_engine)

    def __str__(self) -> str:
        trainer = f"{plural(self.ranks, 'trainer rank')} on {'GPUs' if self.trainer_on_gpu else 'the CPU'}"
        device = f"{plural(self.gpus_per_engine, 'GPU')} each" if self.gpus_per_engine else "the CPU"
        total = f"; {plural(self.gpus, 'GPU')} in all{', shared in turn' if self.colocate else ''}" if self.gpus else ""
        return f"{trainer}, {plural(self.engines, 'engine')} on {device}{total}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def plan_layout(settings: Settings, available_gpus: int) -> Layout:
    """A role that --resource leaves out gets the fewest GPUs that it can run on, if there are any to be had."""
    megatron = settings.train_backend == "megatron"
    fewest, per_engine = settings.model_parallel_ranks if megatron else 1, settings.rollout_num_gpus_per_engine
    for role in ("critic", "genrm"):
        if role in settings.resource:
            raise UsageError(f"--resource names the role {role}, which {settings.algorithm} does not have.")
    if not megatron and settings.model_parallel_ranks > 1:
        raise UsageError("the parallel sizes, such as --tensor-model-parallel-size, need --train-backend megatron.")

    colocate = settings.colocate
    if settings.resource:
        on_gpus = any(gpus for _, gpus in settings.resource.values())
    else:
        on_gpus = available_gpus > 0
        colocate = colocate or available_gpus < fewest + per_engine
    shared = math.lcm(fewest, per_engine)
    replicas, trainer_gpus = settings.resource.get("actor", (1, (shared if colocate else fewest) * on_gpus))
    ranks = trainer_gpus or (replicas if replicas > 1 else fewest)
    engines, engine_gpus = settings.resource.get("rollout", (1, trainer_gpus if colocate else per_engine * on_gpus))
    if settings.sglang_urls and settings.rollout_backend == "sglang":
        engines, engine_gpus = len(settings.sglang_urls), 0
    if engine_gpus % per_engine:
        raise UsageError(f"--rollout-num-gpus-per-engine {per_engine} does not divide the {engine_gpus} rollout GPUs.")
    if ranks > 1 and not megatron:
        raise UsageError(f"the torch trainer runs on one device, not {ranks}. Use --train-backend megatron for more.")
    if engine_gpus and per_engine > 1 and settings.rollout_backend == "torch":
        raise UsageError(
            "a torch engine runs on one GPU. --rollout-num-gpus-per-engine needs --rollout-backend sglang."
        )

    colocate = colocate and trainer_gpus > 0 and engine_gpus > 0
    if colocate and engine_gpus > trainer_gpus:
        raise UsageError(f"under --colocate the {engine_gpus} rollout GPUs must fit in the actor's {trainer_gpus}.")
    tensor_parallel = math.lcm(settings.tensor_model_parallel_size, settings.expert_tensor_ranks)
    block = math.lcm(tensor_parallel, per_engine if colocate else 1)
    if colocate and trainer_gpus % per_engine:
        raise UsageError(f"under --colocate, engines of {per_engine} GPUs must divide the actor's {trainer_gpus}.")
    return Layout(
        ranks, trainer_gpus > 0, engine_gpus // per_engine or engines, per_engine * (engine_gpus > 0), colocate, block
    )
