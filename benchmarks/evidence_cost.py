"""Measures what keeping evidence for `relax explain` costs a healthy step, in a run of the quick start.

Example: .venv/bin/python -m benchmarks.evidence_cost

Two runs differ by more than the cost does, so it times the calls themselves. The time includes writing to the disk.
"""

import argparse
import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import relax
from benchmarks.harness import ROOT, print_table
from relax.backends.gradient_watch import GradientWatch
from relax.backends.torch.trainer import TorchTrainer
from relax.checkpoint.bad_steps import BadStepStore
from relax.sample import Batch
from relax.training import loop
from relax.training.gap_evidence import keep_gap_evidence

LARGE_SAMPLES, LARGE_TOKENS = 4096, 4096


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.arguments: dict[str, Any] = {}
        """Of the latest call."""

    @contextlib.contextmanager
    def timing(self, name: str, owner: Any, attribute: str) -> Iterator[None]:
        function: Callable[..., Any] = getattr(owner, attribute)

        def timed(*arguments: Any) -> Any:
            self.arguments[name], began = arguments, time.perf_counter()
            result = function(*arguments)
            self.seconds[name] += time.perf_counter() - began
            return result

        with mock.patch.object(owner, attribute, timed):
            yield


def large_batch(small: Batch) -> Batch:
    tokens, targets = np.resize(np.concatenate([t.tokens for t in small]), LARGE_TOKENS), np.arange(96, LARGE_TOKENS)
    fields = {"rollout_log_probs": np.zeros(len(targets), np.float32)}
    return [replace(small[0], tokens=tokens, targets=targets, fields=fields)] * LARGE_SAMPLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--run-dir", help="where to train, to measure another disk. Default: a temporary folder")
    options, clock = parser.parse_args(), Clock()
    with (
        contextlib.nullcontext(options.run_dir) if options.run_dir else tempfile.TemporaryDirectory() as folder,
        clock.timing("gap", loop, "keep_gap_evidence"),
        clock.timing("watched update", GradientWatch, "update"),
        clock.timing("update", TorchTrainer, "update"),
    ):
        job = {"run_dir": folder, "num_rollout": options.steps, "skip_eval_before_train": True}
        run = relax.train(ROOT / "configs/quickstart.yaml", **job)
        step, bad = float(np.nanmean(run.columns()["step_time_s"])), len(BadStepStore(run.path).folders())
        plan, _, batch, metrics = clock.arguments["gap"]
        batch, began = large_batch(batch), time.perf_counter()
        keep_gap_evidence(replace(plan, run_dir=Path(folder, "large")), 1, batch, metrics)
        large = time.perf_counter() - began
        size = sum(path.stat().st_size for path in Path(folder, "large").rglob("*.npz"))
    costs = {"--step": clock.seconds["watched update"] - clock.seconds["update"], "--gap": clock.seconds["gap"]}
    costs["Both"] = sum(costs.values())
    print(f"A step takes {step:.2f} s on average. {bad} of the {options.steps} steps were kept as bad.")
    rows = [[name, f"{s / options.steps * 1e3:.2f} ms", f"{s / options.steps / step:.3%}"] for name, s in costs.items()]
    print_table(["Evidence for", "A step", "Share"], rows)
    print(
        f"{LARGE_SAMPLES:,} samples of {LARGE_TOKENS:,} tokens: {large * 1e3:.0f} ms, and {size / 1e6:.1f} MB on disk"
    )


if __name__ == "__main__":
    main()
