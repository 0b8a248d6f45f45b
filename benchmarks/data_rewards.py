"""Measures what opening a data file and scoring a step cost.

python benchmarks/data_rewards.py
"""

import asyncio
import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from relax.config.settings import Settings
from relax.data.rows import Rows
from relax.rewards.runner import RewardRunner
from relax.sample import Sample

REWARDS = {
    "exact": Settings(rm_type="exact"),
    "f1": Settings(rm_type="f1"),
    "format": Settings(rm_type="format"),
    "own function": Settings(custom_rm_path=f"{__file__}:trivial"),
}


def trivial(args: Settings, sample: Sample) -> float:
    return float(sample.response == sample.label)


def open_rows(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        with path.open("w") as file:
            for order in range(count):
                question = f"Order {order}: Chen bought a tent, which ships to Cairo on Monday.\nWhat is its number?"
                print(json.dumps({"prompt": [{"role": "user", "content": question}], "label": order}), file=file)
        start = time.perf_counter()
        Rows(str(path), REWARDS["exact"])
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        print(f"{count:>9,} rows, {path.stat().st_size / 1e6:3.0f} MB: {seconds:.1f} s, peak memory {peak:.0f} MB")


async def seconds_to_score(grader: RewardRunner, count: int, tokens: int) -> float:
    ids = np.arange(tokens, dtype=np.int32)
    arrays = {"tokens": ids, "rollout_log_probs": np.zeros_like(ids, np.float32), "weight_versions": ids * 0}
    response = " ".join(f"w{token % 1000}" for token in ids)
    samples = [Sample(label="4", response=response, response_length=tokens, **arrays) for _ in range(count)]
    start = time.perf_counter()
    await grader.score(samples)
    return time.perf_counter() - start


async def main() -> None:
    for count in (100_000, 1_000_000):
        open_rows(count)
    for name, settings in REWARDS.items():
        with RewardRunner(settings) as grader:
            small = statistics.median([await seconds_to_score(grader, 32, 16) for _ in range(21)])
            large = await seconds_to_score(grader, 4096, 8000)
        print(f"{name:>12}: 32 x 16 tokens {1000 * small:.1f} ms, 4,096 x 8,000 tokens {large:.2f} s")


if __name__ == "__main__":
    asyncio.run(main())
