"""Reserves nodes and GPUs, and starts actors on them.

Placement groups hold the GPUs, and an actor is told which of them to use. Ray's own assignment could neither show a
rank its neighbours, which NCCL needs, nor put a trainer and a many-GPU engine on the same devices.
"""

import asyncio
import logging
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from relax.backends.sglang.span import Span, free_ports
from relax.config.settings import Settings
from relax.errors import RelaxError
from relax.jobs.ownership import owned_name, owner_environment
from relax.training.layout import USUAL_GPUS_PER_NODE, Layout, on_nodes, plural

logger = logging.getLogger(__name__)

# By default glibc returns each large tensor to the kernel, and every pass then pays for its page faults again.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass(frozen=True)
class Placement:
    """Where one actor runs."""

    node: str
    ip: str
    gpus: tuple[str, ...] = ()
    group: Any = None
    bundle: int = 0
    span: Span = field(default_factory=Span)
    followers: tuple["Placement", ...] = ()
    """The other nodes of an engine that spans several."""


def live_nodes() -> list[dict[str, Any]]:
    """This node first."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return sorted(nodes, key=lambda node: (node["NodeID"] != here, node["NodeManagerAddress"], node["NodeID"]))


def _gpus_by_node() -> list[int]:
    return [int(node["Resources"].get("GPU", 0)) for node in live_nodes()]


def cluster_gpus() -> int:
    return sum(_gpus_by_node())


def _identify() -> tuple[str, str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), ray.util.get_node_ip_address(), context.get_accelerator_ids()["GPU"]


def _strategy(placement: Placement) -> Any:
    if placement.group:
        return PlacementGroupSchedulingStrategy(placement.group, placement.bundle)
    return NodeAffinitySchedulingStrategy(placement.node, soft=False)


async def _as_one_engine(parts: list[Placement]) -> Placement:
    if len(parts) == 1:
        return parts[0]
    port = await ray.remote(free_ports).options(num_cpus=0, scheduling_strategy=_strategy(parts[0])).remote()
    spans = Span.over([part.ip for part in parts], port)
    first, *others = (replace(part, span=span) for part, span in zip(parts, spans, strict=True))
    return replace(first, followers=tuple(others))


def _trainer_block(layout: Layout) -> int:
    spans = layout.colocate and layout.nodes_for(layout.gpus_per_engine) > 1
    return layout.gpus_per_node if spans else layout.block


def _engine_blocks(layout: Layout, gpus: int) -> list[int]:
    """An engine's GPUs on each of its nodes."""
    return [min(gpus, layout.gpus_per_node)] * layout.nodes_for(gpus)


class Placer:
    def __init__(self, settings: Settings, layout: Layout, private: bool) -> None:
        self._settings, self._private = settings, private
        self.layout = on_nodes(settings, layout, max(_gpus_by_node()) or USUAL_GPUS_PER_NODE)
        self._groups: list[Any] = []
        self._ranks: list[Placement] = []

    def check_capacity(self, layout: Layout) -> None:
        per_node = _gpus_by_node()
        if layout.gpus > sum(per_node):
            raise RelaxError(
                f"the job asks for {plural(layout.gpus, 'GPU')} ({layout}), but the cluster has {sum(per_node)} on "
                f"{plural(len(per_node), 'node')}. Change --resource, use --colocate, or add nodes."
            )
        blocks = [_trainer_block(layout)] * (layout.ranks // _trainer_block(layout) * layout.trainer_on_gpu)
        blocks += _engine_blocks(layout, layout.gpus_per_engine) * (0 if layout.colocate else layout.engines)
        blocks += [size for each in layout.served for size in _engine_blocks(layout, each.gpus) * each.replicas]
        free = list(per_node)
        for size in sorted(blocks, reverse=True):
            if size > max(free):
                raise RelaxError(
                    f"the job asks for {plural(layout.gpus, 'GPU')} in tensor-parallel groups of {size}, each on one "
                    f"node, but the cluster has nodes with {', '.join(map(str, per_node))} GPUs."
                )
            free[free.index(max(free))] -= size

    async def _reserve(self, role: str, blocks: int, size: int) -> list[Placement]:
        """Reserves `blocks` bundles of `size` GPUs. Returns a placement for each, sorted by node."""
        group = ray.util.placement_group([{"GPU": size}] * blocks, strategy="PACK", name=owned_name(role))
        self._groups.append(group)
        ready, waited = asyncio.ensure_future(group.ready()), 0.0
        while not (await asyncio.wait([ready], timeout=(pause := min(15, self._settings.startup_timeout))))[0]:
            waited += pause
            free = int(ray.available_resources().get("GPU", 0))
            numbers = f"asks for {plural(blocks * size, 'GPU')}, but the cluster has {free} free of {cluster_gpus()}"
            if waited >= self._settings.startup_timeout:
                ready.cancel()
                self.release(group)
                raise RelaxError(f"the {role} {numbers}, after {waited:g} s (--startup-timeout).")
            logger.info("Waiting: the %s %s.", role, numbers)
        identify = ray.remote(num_cpus=0, num_gpus=size)(_identify)
        strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(blocks)]
        found = await asyncio.gather(*(identify.options(scheduling_strategy=s).remote() for s in strategies))
        placements = [Placement(node, ip, tuple(gpus), group, index) for index, (node, ip, gpus) in enumerate(found)]
        return sorted(placements, key=lambda placement: (placement.ip, placement.node, placement.gpus))

    def _on_cpu(self, turn: int) -> Placement:
        nodes = [node for node in live_nodes() if node["Resources"].get("CPU")] or live_nodes()
        node = nodes[turn % len(nodes)]
        return Placement(node["NodeID"], node["NodeManagerAddress"])

    async def place_trainer(self) -> list[Placement]:
        layout = self.layout
        self._ranks = [self._on_cpu(0)] * layout.ranks
        if layout.trainer_on_gpu:
            blocks = await self._reserve("trainer", layout.ranks // _trainer_block(layout), _trainer_block(layout))
            self._ranks = [Placement(b.node, b.ip, (gpu,), b.group, b.bundle) for b in blocks for gpu in b.gpus]
        return self._ranks

    async def place_engine(self, slot: int) -> Placement:
        size = self.layout.gpus_per_engine
        if self.layout.colocate:
            ranks, step = self._ranks[slot * size : (slot + 1) * size], _engine_blocks(self.layout, size)[0]
            nodes = [ranks[first : first + step] for first in range(0, size, step)]
            return await _as_one_engine([replace(node[0], gpus=tuple(r.gpus[0] for r in node)) for node in nodes])
        return await self._reserve_engine("engine", size) if size else self._on_cpu(slot + 1)

    async def place_reward_model(self, role: str, gpus: int, replica: int) -> Placement:
        return await self._reserve_engine(role, gpus) if gpus else self._on_cpu(replica)

    async def _reserve_engine(self, role: str, gpus: int) -> Placement:
        blocks = _engine_blocks(self.layout, gpus)
        return await _as_one_engine(await self._reserve(role, len(blocks), blocks[0]))

    def _threads(self, placement: Placement, trainer: bool) -> int:
        """A node's cores, split among the processes that compute at once. Without staleness, the roles take turns."""
        if self._settings.cpu_threads or (self._private and os.environ.get("OMP_NUM_THREADS", "").isdigit()):
            return self._settings.cpu_threads or int(os.environ["OMP_NUM_THREADS"])
        resources = {node["NodeID"]: node["Resources"] for node in live_nodes()}.get(placement.node, {})
        cores = int(resources.get("CPU", 1))
        if self._private:
            cores = min(cores, psutil.cpu_count(logical=False) or cores)
        if placement.gpus:
            return max(1, cores // int(resources.get("GPU", 1)))
        ranks = Counter(other.node for other in self._ranks if not other.gpus)[placement.node]
        engines = Counter(self._on_cpu(slot + 1).node for slot in range(self.layout.engines))[placement.node]
        return max(
            1, cores // max(1, ranks + engines if self._settings.max_staleness else ranks if trainer else engines)
        )

    def start(
        self, cls: type, placement: Placement, gpus: list[str], variables: dict[str, str], *, trainer: bool
    ) -> Any:
        """Starts an actor that sees exactly `gpus`. It is told how to start its followers, if it has any."""
        followers = [
            (each.ip, self._options(each, list(each.gpus), variables, trainer)) for each in placement.followers
        ]
        # An engine's health check must never queue behind its requests.
        concurrency = {} if trainer else {"max_concurrency": 100_000}
        actor = ray.remote(cls).options(**self._options(placement, gpus, variables, trainer), **concurrency)
        return actor.remote(self._settings, followers) if followers else actor.remote(self._settings)

    def _options(
        self, placement: Placement, gpus: list[str], variables: dict[str, str], trainer: bool
    ) -> dict[str, Any]:
        variables = variables | placement.span.as_variable() | owner_environment() | ({} if gpus else KEEP_FREED_MEMORY)
        if gpus:  # SGLang turns this off for itself, and NCCL peers that disagree about it hang.
            variables["NCCL_CUMEM_ENABLE"] = os.environ.get("NCCL_CUMEM_ENABLE", "0")
        variables |= {
            "OMP_NUM_THREADS": str(self._threads(placement, trainer)),
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        }
        return {"num_cpus": 0, "scheduling_strategy": _strategy(placement), "runtime_env": {"env_vars": variables}}

    def release(self, group: Any) -> None:
        if group in self._groups:
            self._groups.remove(group)
            ray.util.remove_placement_group(group)

    def close(self) -> None:
        for group in list(self._groups):
            self.release(group)
