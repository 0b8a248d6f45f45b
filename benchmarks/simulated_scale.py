"""The overhead of the controller, the router and the buffer, with SIMULATED engines and a SIMULATED trainer.

The loop, Serve, the object store, the buffer, the metrics and the recorder are real. The engines answer at once with
made-up tokens and share one actor, and the trainer only fetches its batch, so a whole step is overhead.
Example: .venv/bin/python -m benchmarks.simulated_scale
"""

import asyncio
import contextlib
import logging
import tempfile
import time
from collections.abc import AsyncIterator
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
from relax.rollout.scheduler import RolloutScheduler
from relax.rollout.sources import Sources
from relax.runtime.ray.placement import KEEP_FREED_MEMORY
from relax.runtime.ray.router import Roster
from relax.runtime.ray.serving import Fronts
from relax.sample import Batch, Sample, TrainResult
from relax.tasks import in_background
from relax.training.loop import Loop
from relax.training.step_logger import StepLogger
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


async def score(samples: list[Sample]) -> None:
    for sample in samples:
        sample.reward = sample.index % 3


async def nothing(*_: Any) -> dict[str, float]:
    return {}


def own_memory_mb() -> float:
    """Of the controller and the Serve replicas, without the object store."""
    here = psutil.Process()
    replicas = [child for child in here.children(recursive=True) if "ServeReplica" in "".join(child.cmdline())]
    return sum(process.memory_info().rss - process.memory_info().shared for process in (here, *replicas)) / 1e6


async def run(
    fronts: Fronts, actor: Any, engines: int, samples: int, tokens: int, steps: int
) -> tuple[float, dict[int, float]]:
    """The median seconds of a step, and the memory at every hundredth."""
    sizes = {"rollout_batch_size": samples // GROUP, "rollout_max_response_len": tokens, "num_rollout": steps}
    settings = Settings(
        hf_checkpoint=MODEL, prompt_data=str(WORKLOADS["short"][0]), n_samples_per_prompt=GROUP, **sizes
    )
    await fronts.call(
        "rollout", "exchange", Roster(time.time_ns(), {f"{time.time()}-{n}": actor for n in range(engines)})
    )
    task, ends, memory = Task.of(settings), [], {}

    @contextlib.asynccontextmanager
    async def publishing(version: int, times: dict[str, float]) -> AsyncIterator[None]:
        yield
        ends.append(time.perf_counter())
        if version % 100 == 0:
            memory[version] = own_memory_mb()

    async def train(batch: Batch, step: int, kl_scale: float) -> TrainResult:
        return await fronts.call("trainer", "train", [actor], [ray.put(batch)], step, kl_scale)

    episodes = task.training_episodes(fronts.generate)
    with tempfile.TemporaryDirectory() as folder, Recorder(folder) as recorder:
        parts: list[Any] = [
            SimpleNamespace(settings=settings, held_out={}),
            Sources(settings, RolloutScheduler(settings, task.training_prompts(), episodes, score), None),
            SimpleNamespace(train=train),
            SimpleNamespace(publishing=publishing),
            SimpleNamespace(peak_memory=nothing),
            SimpleNamespace(begin=nothing, finish=nothing, trainer_free=nothing),
            StepLogger(settings, recorder, 0, "float32"),
        ]
        await Loop(*parts, nothing, asyncio.Event()).run()
    return median(np.diff(ends)), memory


async def measure(fronts: Fronts) -> None:
    await in_background(fronts.deploy)
    fronts.ready.set()
    actor, rows = Simulated.remote(), []
    _, memory = await run(fronts, actor, 4, 32, 64, 1000)
    for engines, samples in ((64, 1024), (128, 2048), (256, 4096)):
        seconds, _ = await run(fronts, actor, engines, samples, 8000, 12)
        rows.append([str(engines), f"{samples:,}", f"{seconds:.2f}", f"{seconds / samples * 1e3:.2f}"])
    print_table(["Simulated engines", "Samples of 8,000 tokens", "Overhead s a step", "ms a sample"], rows)
    print_table(
        ["After small steps", *map(str, memory)],
        [["Controller and fronts, MB", *(f"{m:.0f}" for m in memory.values())]],
    )


if __name__ == "__main__":
    prepare_process()
    logging.getLogger("relax").setLevel(logging.WARNING)
    with connect("local") as connection, tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(Fronts(connection, Path(scratch))))
