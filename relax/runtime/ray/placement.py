"""Reserves nodes and GPUs, and starts actors on them.

Placement groups hold the GPUs, and an actor is told which of them to use. Ray's own assignment could neither show a
rank its neighbours, which NCCL needs, nor put a trainer and a many-GPU engine on the same devices.
"""

import asyncio
import logging
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from relax.config.settings import Settings
from relax.errors import RelaxError
from relax.jobs.ownership import owned_name, owner_environment
from relax.runtime.ray.actors import STACKS_SIGNAL
from relax.tasks import best_effort
from relax.training.layout import Layout, plural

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


def live_nodes() -> list[dict[str, Any]]:
    """This node first."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return sorted(nodes, key=lambda node: (node["NodeID"] != here, node["NodeManagerAddress"], node["NodeID"]))


def cluster_gpus() -> int:
    return int(sum(node["Resources"].get("GPU", 0) for node in live_nodes()))


def _identify() -> tuple[str, str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), ray.util.get_node_ip_address(), context.get_accelerator_ids()["GPU"]


async def dump_stacks(placement: Placement, pid: int) -> None:
    """Makes an actor print every thread's stack into the job's log."""
    send = ray.remote(num_cpus=0)(lambda pid, number: os.kill(pid, number))
    on_node = NodeAffinitySchedulingStrategy(placement.node, soft=False)
    await best_effort(send.options(scheduling_strategy=on_node).remote(pid, int(STACKS_SIGNAL)), 30)
    await asyncio.sleep(1)  # Ray forwards an actor's output a moment later.


class Placer:
    def __init__(self, settings: Settings, layout: Layout, private: bool) -> None:
        self._settings, self.layout, self._private = settings, layout, private
        self._groups: list[Any] = []
        self._ranks: list[Placement] = []

    def check_capacity(self, layout: Layout) -> None:
        per_node = [int(node["Resources"].get("GPU", 0)) for node in live_nodes()]
        if layout.gpus > sum(per_node):
            raise RelaxError(
                f"the job asks for {plural(layout.gpus, 'GPU')} ({layout}), but the cluster has {sum(per_node)} on "
                f"{plural(len(per_node), 'node')}. Change --resource, use --colocate, or add nodes."
            )
        blocks = [layout.block] * (layout.ranks // layout.block * layout.trainer_on_gpu)
        blocks += [layout.gpus_per_engine] * (0 if layout.colocate else layout.engines)
        blocks += [served.gpus for served in layout.served for _ in range(served.replicas)]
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
            blocks = await self._reserve("trainer", layout.ranks // layout.block, layout.block)
            self._ranks = [Placement(b.node, b.ip, (gpu,), b.group, b.bundle) for b in blocks for gpu in b.gpus]
        return self._ranks

    async def place_engine(self, slot: int) -> Placement:
        size = self.layout.gpus_per_engine
        if self.layout.colocate:
            ranks = self._ranks[slot * size : (slot + 1) * size]
            return Placement(
                ranks[0].node, ranks[0].ip, tuple(r.gpus[0] for r in ranks), ranks[0].group, ranks[0].bundle
            )
        return (await self._reserve("engine", 1, size))[0] if size else self._on_cpu(slot + 1)

    async def place_reward_model(self, role: str, gpus: int, replica: int) -> Placement:
        return (await self._reserve(role, 1, gpus))[0] if gpus else self._on_cpu(replica)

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
        """Starts an actor that sees exactly `gpus`."""
        variables = variables | owner_environment() | ({} if gpus else KEEP_FREED_MEMORY)
        if gpus:  # SGLang turns this off for itself, and NCCL peers that disagree about it hang.
            variables["NCCL_CUMEM_ENABLE"] = os.environ.get("NCCL_CUMEM_ENABLE", "0")
        variables |= {
            "OMP_NUM_THREADS": str(self._threads(placement, trainer)),
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        }
        strategy = NodeAffinitySchedulingStrategy(placement.node, soft=False)
        if placement.group:
            strategy = PlacementGroupSchedulingStrategy(placement.group, placement.bundle)
        # An engine's health check must never queue behind its requests.
        concurrency = {} if trainer else {"max_concurrency": 100_000}
        actor = ray.remote(num_cpus=0, **concurrency)(cls)
        return actor.options(scheduling_strategy=strategy, runtime_env={"env_vars": variables}).remote(self._settings)

    def release(self, group: Any) -> None:
        if group in self._groups:
            self._groups.remove(group)
            ray.util.remove_placement_group(group)

    def close(self) -> None:
        for group in list(self._groups):
            self.release(group)
