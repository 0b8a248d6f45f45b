"""Checks and times Relax on one GPU, with random models and no network. The default parts end within --minutes.

Without a GPU, it goes through the same motions with a tiny model.
Example: .venv/bin/python -m benchmarks.gpu --parts steps
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.features import run_features
from benchmarks.gpu.workloads import WORKLOADS, Ceilings, Workload, config_of, floor_seconds, save_model, save_prompts
from benchmarks.harness import Measured, print_table, run_relax, run_trl
from relax.backends.models import quiet_transformers

PARTS = {
    "checks": "the tests of the GPU code, and a tiny run of each feature",
    "steps": "both workloads, against their floors and TRL",
    "exactness": "what it costs that cuBLAS may not choose its kernels freely",
    "4b": "a 4B model on the reasoning workload",
}
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


class Benchmark:
    def __init__(self, folder: Path, minutes: float) -> None:
        self._folder, self._deadline, self.failed = folder, time.monotonic() + 60 * minutes, False
        self._workloads = WORKLOADS if ON_GPU else {name: Workload(2, 4, 80, 8, 2) for name in WORKLOADS}

    def _seconds(self, most: float) -> float:
        return max(0, min(most, self._deadline - time.monotonic()))

    def _measured(self, run: Callable[..., Measured], *arguments: Any, **options: Any) -> Measured | None:
        """A run that fails costs only its own figures."""
        try:
            return run(*arguments, seconds=self._seconds(180), **options)
        except SystemExit as failure:
            print(str(failure)[-3000:], file=sys.stderr)
            self.failed = True
            return None

    def _inputs(self, name: str, shape: str) -> tuple[str, str]:
        model = save_model(self._folder / shape, shape if ON_GPU else "tiny", DEVICE)
        return str(model), save_prompts(self._folder / f"{name}.jsonl", self._workloads[name])

    def _relax(self, name: str, shape: str = "1.7B", *more: str, module: str = "relax") -> Measured | None:
        (model, rows), workload = self._inputs(name, shape), self._workloads[name]
        flags = f"--hf-checkpoint {model} --prompt-data {rows} --custom-rm-path benchmarks.gpu.rewards.noisy --lr 1e-6"
        flags += f" --rollout-batch-size {workload.prompts} --n-samples-per-prompt {workload.samples} --num-rollout 4"
        flags += f" --rollout-max-response-len {workload.response_tokens} --no-apply-chat-template"
        return self._measured(run_relax, [*flags.split(), *more], module=module, last_step=3)

    def _trl(self, name: str) -> Measured | None:
        (model, rows), workload = self._inputs(name, "1.7B"), self._workloads[name]
        sizes = {"prompts": workload.prompts, "samples": workload.samples, "max_response": workload.response_tokens}
        options = {"micro_batch": workload.trl_micro_batch, "dtype": "bfloat16" if ON_GPU else "float32"}
        return self._measured(run_trl, {"model": model, "rows": rows, "steps": 2, "device": DEVICE} | sizes | options)

    def checks(self) -> None:
        seconds = self._seconds(130) if ON_GPU else self._seconds(600)
        tests = ["timeout", str(seconds), sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        chosen = (
            ["-k", "gpu or triton and not compile", "tests/backends"]
            if ON_GPU
            else ["tests/backends/torch/test_paging.py"]
        )
        with ThreadPoolExecutor(1) as pool:
            tested = pool.submit(
                subprocess.run, [*tests, *chosen, "-n", "4" if ON_GPU else "0"], capture_output=True, text=True
            )
            self.failed |= not run_features(self._folder, seconds, ON_GPU)
        print(tested.result().stdout[-4000:], tested.result().stderr[-1000:], flush=True)
        self.failed |= tested.result().returncode != 0

    def steps(self) -> None:
        ceilings, rows = Ceilings.measure(DEVICE), []
        torch.cuda.empty_cache()
        print(f"Ceilings: {ceilings.flops / 1e12:.3g} TFLOP/s and {ceilings.bytes_per_s / 1e12:.3g} TB/s.\n")
        runs = {name: self._relax(name) for name in self._workloads}
        for name, ours in runs.items():
            if ours:
                floors = floor_seconds(config_of("1.7B" if ON_GPU else "tiny"), self._workloads[name], ceilings)
                trl, seconds = self._trl(name), ours.mean("seconds")
                stages = [ours.mean(metric) for metric in ("generation_time_s", "optimization_time_s", "sync_time_s")]
                row = [
                    name,
                    f"{seconds:.2f}",
                    " + ".join(f"{x:.2f}" for x in stages),
                    " + ".join(f"{x:.2f}" for x in floors),
                ]
                row += [f"{seconds / sum(floors):.2f}", f"{ours.mean('mfu'):.0%}", f"{ours.mean('logprob_gap_max'):g}"]
                rows.append(
                    [
                        *row,
                        *((f"{trl.mean('seconds'):.1f}", f"{trl.mean('seconds') / seconds:.1f}x") if trl else ("", "")),
                    ]
                )
        columns = ["Workload", "Relax s", "Sampling + training + sync", "Floor s", "Times the floor", "MFU", "Gap"]
        print_table([*columns, "TRL s", "Speed-up"], rows)

    def exactness(self) -> None:
        rows = []
        for name in self._workloads:
            exact, free = (
                self._relax(name, "1.7B", "--in-process", module=each)
                for each in ("relax", "benchmarks.gpu.free_products")
            )
            if exact and free:
                seconds = exact.mean("seconds"), free.mean("seconds")
                rows.append([name, *(f"{x:.2f}" for x in seconds), f"{seconds[0] / seconds[1] - 1:.1%}"])
        print_table(["Workload", "Exact s", "Free products s", "Cost"], rows)

    def four_billion(self) -> None:
        if ours := self._relax("reasoning", "4B"):
            figures = [ours.mean(name) for name in ("seconds", "peak_memory_gb.actor", "peak_memory_gb.rollout")]
            print_table(["4B: step s", "Trainer GB", "Engine GB"], [[f"{figure:.1f}" for figure in figures]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    described = "; ".join(f"{name}: {what}" for name, what in PARTS.items())
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["checks", "steps"], help=described)
    parser.add_argument("--minutes", type=float, default=8, help="whatever is still running then is stopped")
    arguments = parser.parse_args()
    quiet_transformers()
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: these figures mean nothing.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), arguments.minutes)
        for part in arguments.parts:
            getattr(benchmark, part.replace("4b", "four_billion"))()
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
