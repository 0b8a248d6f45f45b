"""Measures what recording costs a step, and how fast a long recording is read.

python benchmarks/recording_cost.py runs/quickstart

The run supplies the metrics and samples that are replayed, and the step time to compare with.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from relax.record import Recorder, Run


def cost(
    metrics: dict[str, Any], samples: list[dict[str, Any]], keep: int | Literal["all"], steps: int
) -> tuple[float, float]:
    """Seconds a step that the loop waits, and of CPU in all threads."""
    waited = 0.0
    with tempfile.TemporaryDirectory() as folder, Recorder(folder, keep_samples=keep) as recorder:
        cpu = time.process_time()
        for step in range(1, steps + 1):
            began = time.perf_counter()
            recorder.log_samples(step, samples)
            recorder.log_step(step, metrics)
            waited += time.perf_counter() - began
            recorder.flush()  # Real steps are far enough apart for the writer to catch up and sync after each.
        return waited / steps, (time.process_time() - cpu) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--steps", type=int, default=100_000, help="length of the recording that is read")
    options = parser.parse_args()
    run = Run.open(options.run)
    metrics = [row for row in run.steps() if "step_time_s" in row][-1]
    step_time = float(np.nanmedian(run.columns()["step_time_s"]))
    count = run.settings["rollout_batch_size"] * run.settings["n_samples_per_prompt"]
    own = list(itertools.islice(itertools.cycle(run.samples()), count))
    large = [own[i % count] | {"response": f"word{i % 10} " * 5000} for i in range(4096)]
    print(f"{len(metrics)} metrics a step; the run's median step takes {step_time:.2f} s")
    for title, samples, steps in ((f"its {count} samples", own, 200), ("4,096 samples of 30 kB", large, 5)):
        for keep in (2, "all"):
            waited, cpu = cost(metrics, samples, keep, steps)
            share = f" ({max(waited, cpu) / step_time:.4%} of the step)" if samples is own else ""
            print(f"{title}, keeping {keep}: the loop waits {waited * 1e3:.2f} ms; {cpu * 1e3:.2f} ms of CPU{share}")

    readers: dict[str, Callable[[Run], object]] = {"columns()": Run.columns, "steps()": Run.steps}
    with tempfile.TemporaryDirectory() as folder:
        with Recorder(folder) as recorder:
            for step in range(1, options.steps + 1):
                recorder.log_step(step, metrics)
        for name, read in readers.items():
            began = time.perf_counter()
            read(Run.open(folder))
            print(f"{name} of {options.steps:,} steps: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
