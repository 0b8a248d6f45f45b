"""How many processes each role gets, and on how many GPUs."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from relax.config.settings import Settings
from relax.errors import UsageError

USUAL_GPUS_PER_NODE = 8


class ServedRole(NamedTuple):
    role: str
    replicas: int
    gpus: int
    """The GPUs of each replica."""


@dataclass(frozen=True)
class Layout:
    ranks: int
    """0 if the job has no trainer."""
    trainer_on_gpu: bool
    """Each rank then has one."""
    engines: int
    gpus_per_engine: int
    colocate: bool
    block: int
    """The trainer's GPUs are reserved in blocks of this many, each on one node unless its engine spans several."""
    served: tuple[ServedRole, ...] = ()
    """The judge and the reward model, which have devices of their own."""
    gpus_per_node: int = field(default=USUAL_GPUS_PER_NODE, compare=False)

    def nodes_for(self, gpus: int) -> int:
        """The nodes that an engine of so many GPUs spans."""
        return max(1, math.ceil(gpus / self.gpus_per_node))

    def _devices(self, gpus: int) -> str:
        over = f" over {nodes} nodes" if (nodes := self.nodes_for(gpus)) > 1 else ""
        return f"{plural(gpus, 'GPU')} each{over}" if gpus else "the CPU"

    @property
    def gpus(self) -> int:
        engines = 0 if self.colocate else self.engines * self.gpus_per_engine
        return self.ranks * self.trainer_on_gpu + engines + sum(each.replicas * each.gpus for each in self.served)

    def __str__(self) -> str:
        trainer = f"{plural(self.ranks, 'trainer rank')} on {'GPUs' if self.trainer_on_gpu else 'the CPU'}"
        others = [(self.engines, "engine", self.gpus_per_engine)] * bool(self.engines)
        others += [(each.replicas, f"{each.role} replica", each.gpus) for each in self.served]
        placed = [f"{plural(n, what)} on {self._devices(gpus)}" for n, what, gpus in others]
        total = f"; {plural(self.gpus, 'GPU')} in all{', shared in turn' if self.colocate else ''}" if self.gpus else ""
        return ", ".join([trainer] * bool(self.ranks) + placed) + total


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def plan_layout(settings: Settings, available_gpus: int) -> Layout:
    """A role that --resource leaves out gets the fewest GPUs that it can run on, if any are available."""
    layout = _with_a_trainer(settings, available_gpus)
    if settings.debug_rollout_only:  # Colocated engines keep the GPUs that they would have shared.
        layout = replace(layout, ranks=0, trainer_on_gpu=False, colocate=False, block=1)
    # The available GPUs may be a whole cluster's. The placer knows its nodes, and checks again.
    return on_nodes(settings, layout, max(USUAL_GPUS_PER_NODE, available_gpus))


def on_nodes(settings: Settings, layout: Layout, gpus_per_node: int) -> Layout:
    """The layout on nodes of this size, or of --gpus-per-node. Raises if an engine cannot span them."""
    node = settings.gpus_per_node or gpus_per_node
    for role, _, gpus in [("rollout", layout.engines, layout.gpus_per_engine), *layout.served]:
        if gpus > node and gpus % node:
            raise UsageError(
                f"--{role}-num-gpus-per-engine {gpus} is more than a node's {node} GPUs, so it must be a whole number "
                f"of nodes, such as {gpus // node * node} or {gpus // node * node + node}. If your nodes have another "
                "size, give it as --gpus-per-node."
            )
    far_from_rank_0 = layout.ranks and layout.gpus_per_engine > node and not (layout.colocate and layout.engines == 1)
    if settings.weight_sync == "shared" and far_from_rank_0:
        raise UsageError(
            f"--weight-sync shared reaches only the trainer's first node, but engines of {layout.gpus_per_engine} GPUs "
            f"take other nodes of {node}. Use auto, collective or disk."
        )
    return replace(layout, gpus_per_node=node)


def _with_a_trainer(settings: Settings, available_gpus: int) -> Layout:
    megatron = settings.train_backend == "megatron"
    fewest, per_engine = settings.model_parallel_ranks if megatron else 1, settings.rollout_num_gpus_per_engine
    _check_roles(settings)
    if not megatron and settings.model_parallel_ranks > 1:
        raise UsageError("the parallel sizes, such as --tensor-model-parallel-size, need --train-backend megatron.")

    colocate = settings.colocate
    if settings.resource:
        on_gpus = any(gpus for _, gpus in settings.resource.values())
        served = _served(settings, math.inf if on_gpus else 0)
    else:
        on_gpus, served = available_gpus > 0, _served(settings, available_gpus - math.lcm(fewest, per_engine))
        colocate = colocate or available_gpus - sum(each.gpus for each in served) < fewest + per_engine
    shared = math.lcm(fewest, per_engine)
    replicas, trainer_gpus = settings.resource.get("actor", (1, (shared if colocate else fewest) * on_gpus))
    if trainer_gpus and not colocate:  # The actor and the critic take turns, so both use all these GPUs.
        trainer_gpus += settings.resource.get("critic", (1, 0))[1]
    ranks = trainer_gpus or (replicas if replicas > 1 else fewest)
    engines, engine_gpus = settings.resource.get("rollout", (1, trainer_gpus if colocate else per_engine * on_gpus))
    if settings.sglang_urls and settings.rollout_backend == "sglang":
        engines, engine_gpus = len(settings.sglang_urls), 0
    if not settings.samples_responses:
        engines = engine_gpus = 0
    if engine_gpus % per_engine:
        raise UsageError(f"--rollout-num-gpus-per-engine {per_engine} does not divide the {engine_gpus} rollout GPUs.")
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
        ranks,
        trainer_gpus > 0,
        engine_gpus // per_engine or engines,
        per_engine * (engine_gpus > 0),
        colocate,
        block,
        served,
    )


def _check_roles(settings: Settings) -> None:
    algorithm, named = settings.algorithm_spec, settings.resource
    if "critic" in named and not algorithm.use_critic:
        raise UsageError(f"--resource names the role critic, which {settings.algorithm} does not have.")
    if named and algorithm.use_critic and "critic" not in named:
        raise UsageError(f'{settings.algorithm} needs a critic, but --resource has none. Add "critic": [1, GPUS].')
    for role, flag in (("genrm", "--genrm-model-path without --genrm-url"), ("reward_model", "--reward-model")):
        if role in named and role not in settings.served_roles and not settings.debug_train_only:
            raise UsageError(f"--resource names the role {role}, which a run has only with rollouts and {flag}.")


def _served(settings: Settings, spare_gpus: float) -> tuple[ServedRole, ...]:
    served = []
    for role in settings.served_roles:
        size = settings.genrm_num_gpus_per_engine if role == "genrm" else 1
        replicas, gpus = settings.resource.get(role, (1, size * (spare_gpus >= size)))  # type: ignore[call-overload]
        if gpus % size:
            raise UsageError(f"--genrm-num-gpus-per-engine {size} does not divide the {gpus} genrm GPUs.")
        if gpus and size > 1 and settings.for_judge().rollout_backend == "torch":
            raise UsageError(
                "a torch engine runs on one GPU. --genrm-num-gpus-per-engine needs --genrm-backend sglang."
            )
        served.append(ServedRole(role, gpus // size or replicas, size * (gpus > 0)))
        spare_gpus -= gpus
    return tuple(served)
