"""Staleness 0 against staleness 2, when every sample waits on a slow environment with a long tail.

The trainer and the engine get one core each in both runs, as they would each have their own GPUs.
Example: .venv/bin/python -m benchmarks.asynchrony
"""

import argparse
import asyncio
import random
from typing import Any

from benchmarks.harness import MODEL, WORKLOADS, print_table, run_relax


async def slow_environment(args: Any, sample: Any) -> float:
    """Log-normal waits with a median of 0.5 s. The reward is noise, so that every step has as much to train on."""
    draws = random.Random(sample.index)
    await asyncio.sleep(0.5 * draws.lognormvariate(0, 1))
    return draws.random()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    flags = [
        *("--hf-checkpoint", MODEL, "--prompt-data", WORKLOADS["short"][0], "--num-rollout", steps, "--cpu-threads", 1),
        *("--custom-rm-path", f"{__file__}:slow_environment", "--rollout-max-response-len", 8),
        *("--rollout-batch-size", 4, "--n-samples-per-prompt", 4),
    ]
    runs = [run_relax([*flags, "--max-staleness", staleness]) for staleness in (0, 2)]
    for run in runs:  # An asynchronous run generates ahead at its start, and nothing in its last two steps.
        run.steps = run.steps[:-2]
    sync, overlapped = runs
    rollout = sync.mean("generation_time_s") + sync.mean("reward_time_s")
    training = sync.mean("optimization_time_s") + sync.mean("sync_time_s")
    seconds = overlapped.mean("seconds")
    row = [f"{figure:.2f}" for figure in (rollout, training, sync.mean("seconds"), seconds)]
    row += [f"{sync.mean('seconds') / seconds:.2f}x", f"{seconds / max(rollout, training) - 1:+.0%}"]
    print_table(
        ["Rollout s", "Training s", "Step s, staleness 0", "Step s, staleness 2", "Speed-up", "Over the slower stage"],
        [row],
    )


if __name__ == "__main__":
    main()
