"""The overhead of the controller, the router and the buffer, with SIMULATED engines and a SIMULATED trainer.

The loop, Serve, the object store, the buffer, the metrics and the recorder are real. The engines answer at once with
made-up tokens and share one actor, and the trainer only fetches its batch, so a whole step is overhead.
Example: .venv/bin/python -m benchmarks.simulated_scale
"""

import asyncio
import logging
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import ray

from benchmarks.harness import MODEL, WORKLOADS, print_table
from relax.backends.protocols import Completion, Request
from relax.config.settings import Settings
from relax.jobs.connection import connect
from relax.process import prepare_process
from relax.record import Recorder
from relax.runtime.ray.placement import KEEP_FREED_MEMORY, Placement
from relax.runtime.ray.registry import Member, Registry
from relax.runtime.ray.router import generate
from relax.sample import Batch, Sample, TrainResult
from relax.tasks import in_background
from relax.training import wiring
from relax.training.layout import plan_layout
from relax.training.plan import Plan
from relax.training.stopping import Stop
from relax.training.task import Task

GROUP = 8


@ray.remote(num_cpus=0, runtime_env={"env_vars": KEEP_FREED_MEMORY})
class Simulated:
    def generate(self, requests: list[Request]) -> "ray.ObjectRef[list[list[Completion]]]":
        def completion(seed: int, length: int) -> Completion:
            tokens, log_probs = np.arange(length, dtype=np.int32), np.full(length, -1, np.float32)
            return Completion(tokens, log_probs, 0, "length", text=f"{seed % 1000:3d} " * length)

        return ray.put([[completion(seed, r.sampling.max_new_tokens) for seed in r.seeds] for r in requests])

    def train(self, batch: Batch, step: int, kl_scale: float) -> TrainResult:
        return TrainResult(
            dict.fromkeys(("nan_count", "inf_count", "entropy_mean", "grad_norm"), 0), [0.0] * len(batch)
        )


class SimulatedRuntime:
    """It stands in for the trainer group, the engine pool and the reward models at once."""

    dtype, sessions = "float32", None

    def __init__(self, app: Any, actor: Any, engines: int) -> None:
        registry = Registry()
        registry.members = {str(n): Member(str(n), n, Placement("", ""), actor) for n in range(engines)}
        self.trainers = self
        self.engines = SimpleNamespace(
            generate=partial(generate, app.call, registry),
            prepare_for_training=nothing,
            update_weights=self._note_the_step,
            peak_memory_gb=None,
        )
        self.reward_models = SimpleNamespace(call=nothing, peak_memory_gb=nothing)
        self.start, self._actor = nothing, actor
        self.ends: list[float] = []
        self.memory: dict[int, float] = {}

    async def train(self, batch: Batch, step: int, kl_scale: float) -> TrainResult:
        return await self._actor.train.remote(ray.put(batch), step, kl_scale)

    async def assess(self, batch: Batch) -> dict[str, float]:
        return {}

    async def save(self, folder: Path) -> None:
        pass

    async def _note_the_step(self, version: int) -> None:
        self.ends.append(time.perf_counter())
        if version % 100 == 0:
            self.memory[version] = own_memory_mb()


async def score(samples: list[Sample]) -> None:
    for sample in samples:
        sample.reward = sample.index % 3


async def nothing() -> dict[str, float]:
    return {}


def own_memory_mb() -> float:
    """Of the controller and the router, without the object store."""
    here = psutil.Process()
    replicas = [child for child in here.children(recursive=True) if "ServeReplica" in "".join(child.cmdline())]
    return sum(process.memory_info().rss - process.memory_info().shared for process in (here, *replicas)) / 1e6


async def run(
    app: Any, actor: Any, engines: int, samples: int, tokens: int, steps: int
) -> tuple[float, dict[int, float]]:
    """The median seconds of a step, and the memory at every hundredth."""
    sizes = {"rollout_batch_size": samples // GROUP, "rollout_max_response_len": tokens, "num_rollout": steps}
    runtime: Any = SimulatedRuntime(app, actor, engines)
    with tempfile.TemporaryDirectory() as folder, Recorder(folder) as recorder:
        settings = Settings(
            hf_checkpoint=MODEL, prompt_data=str(WORKLOADS["short"][0]), n_samples_per_prompt=GROUP, **sizes
        )
        task = Task.of(settings)
        plan = Plan(
            settings, task, task.training_prompts(), {}, Path(folder), plan_layout(settings, 0), [], lambda _: score
        )
        await wiring.train(plan, runtime, None, recorder, Stop())
    return median(np.diff(runtime.ends)), runtime.memory


async def measure(app: Any) -> None:
    await in_background(app.deploy, "")
    actor, rows = Simulated.remote(), []
    _, memory = await run(app, actor, 4, 32, 64, 1000)
    for engines, samples in ((64, 1024), (128, 2048), (256, 4096)):
        seconds, _ = await run(app, actor, engines, samples, 8000, 12)
        rows.append([str(engines), f"{samples:,}", f"{seconds:.2f}", f"{seconds / samples * 1e3:.2f}"])
    print_table(["Simulated engines", "Samples of 8,000 tokens", "Overhead s a step", "ms a sample"], rows)
    print_table(
        ["After small steps", *map(str, memory)],
        [["Controller and router, MB", *(f"{m:.0f}" for m in memory.values())]],
    )


if __name__ == "__main__":
    prepare_process()
    logging.getLogger("relax").setLevel(logging.WARNING)
    with connect("local", serve=True):
        from relax.runtime.ray.serving import ServeApp

        asyncio.run(measure(ServeApp(private=True)))
