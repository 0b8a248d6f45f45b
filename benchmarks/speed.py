"""Seconds a step of `relax train` against TRL, in one run. Linux only.

Example: .venv/bin/python -m benchmarks.speed --workloads short --parts steps
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.generation import prompts_of
from benchmarks.harness import MODEL, PROMPTS, ROLES, SAMPLES, WORKLOADS, print_table, run_relax, run_trl, watch
from relax.backends.models import load_config
from relax.backends.sglang.check import check_sglang
from relax.backends.sizes import parameter_count
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.runtime.ray.placement import KEEP_FREED_MEMORY

OPTIMIZER_SECONDS = 0.3


def tuned_environment() -> dict[str, str]:
    """The peers get the allocator settings that Relax gives its own actors."""
    return os.environ | KEEP_FREED_MEMORY


def relax_flags(workload: str, steps: int, device: str, prompts: int = PROMPTS) -> list[Any]:
    path, max_response = WORKLOADS[workload]
    placement = [] if device == "cuda" else ["--resource", '{"actor": [1, 0], "rollout": [1, 0]}']
    return [
        *("--hf-checkpoint", MODEL, "--prompt-data", path, "--rm-type", "f1", "--dtype", "float32", "--lr", "1e-6"),
        *("--rollout-batch-size", prompts, "--n-samples-per-prompt", SAMPLES, "--num-rollout", steps),
        *("--rollout-max-response-len", max_response, "--calculate-per-token-loss", *placement),
    ]


def trl_options(workload: str, steps: int, device: str) -> dict[str, Any]:
    path, max_response = WORKLOADS[workload]
    sizes = {"prompts": PROMPTS, "samples": SAMPLES, "max_response": max_response, "micro_batch": SAMPLES}
    return {"model": MODEL, "rows": str(path), "steps": steps, "device": device, "dtype": "float32"} | sizes


def best_flops(device: str) -> float:
    left, right, best = torch.randn(2048, 1536, device=device), torch.randn(1536, 1536, device=device), 0.0
    for _ in range(20):
        started = time.perf_counter()
        (left @ right)[0, 0].item()
        best = max(best, 2 * 2048 * 1536 * 1536 / (time.perf_counter() - started))
    return best


def floor_seconds(workload: str, response: float, flops: float) -> float:
    """The matrix products of generating and training with each prompt computed once, and the optimizer."""
    config = load_config(MODEL)
    head = config.vocab_size * config.hidden_size
    prompt_tokens, response_tokens = sum(map(len, prompts_of(workload))), PROMPTS * SAMPLES * response
    products = (parameter_count(config) - head) * (prompt_tokens + response_tokens) + head * response_tokens
    return (2 + 6) * products / flops + OPTIMIZER_SECONDS


def compare_steps(workloads: list[str], steps: int, device: str) -> None:
    flops, runs, headline, stages = best_flops(device), {}, [], []
    for workload in workloads:
        trl = run_trl(trl_options(workload, steps, device), tuned_environment())
        runs[workload] = trl, run_relax(relax_flags(workload, steps, device))
        flops = max(flops, best_flops(device))  # A shared machine has slow minutes.
        print(f"{workload}: measured", file=sys.stderr)
    for workload, (trl, ours) in runs.items():
        seconds, length = ours.mean("seconds"), ours.mean("completion_len_mean")
        floor = floor_seconds(workload, length, flops)
        times = [f"{trl.mean('seconds'):.1f}", f"{seconds:.2f}", f"{trl.mean('seconds') / seconds:.1f}x"]
        memory = [f"{trl.peak_gb['main']:.1f}", f"{ours.roles_gb:.1f}"]
        rate, lengths = (
            f"{PROMPTS * SAMPLES * length / seconds:.0f}",
            f"{trl.mean('completion_len_mean'):.1f} / {length:.1f}",
        )
        headline.append([workload, *times, *memory, rate, lengths, f"{floor:.1f} ({floor / seconds:.0%})"])
        generation, training = ours.mean("generation_time_s"), ours.mean("optimization_time_s")
        busy = ours.mean("engine_time_s"), ours.mean("trainer_time_s")
        rest = seconds - sum(busy)
        parts = [*busy, generation + training - sum(busy), ours.mean("sync_time_s")]
        stages.append([workload, *(f"{part:.3f}" for part in parts), f"{rest / seconds:.1%}", f"{ours.start_s:.1f}"])
    print(f"The best fp32 matrix product here reaches {flops / 1e9:.0f} GFLOP/s.\n")
    columns = ["TRL s", "Relax s", "Speed-up", "TRL GB", "Relax GB", "Tokens/s", "Response, TRL / Relax"]
    print_table(["Workload", *columns, "Floor s (share)"], headline)
    columns = ["Engine s", "Trainer s", "Routing s", "Weight sync s", "All but engine and trainer", "Start-up s"]
    print_table(["Workload", *columns], stages)


def compare_engines(workloads: list[str], device: str) -> None:
    engines = {"torch": "Relax's engine", "transformers": "transformers' continuous batching", "sglang": "SGLang"}
    try:
        check_sglang(Settings(rollout_backend="sglang"), int(device == "cuda"))
    except UsageError as missing:
        print(f"Without {engines.pop('sglang')}: {missing}", file=sys.stderr)
    rows = []
    for name, title in engines.items():
        output, _ = watch(
            [sys.executable, "-m", "benchmarks.generation", name, device, *workloads], tuned_environment()
        )
        rows.append([title, *(f"{float(rate):.0f}" for rate in re.findall(r"(?m)^RATE \S+ (.*)", output))])
    print_table(["Generated tokens/s", *workloads], rows)


def compare_scale(device: str) -> None:
    lines, rows = WORKLOADS["short"][0].read_text().splitlines(keepends=True), []
    with tempfile.TemporaryDirectory() as folder:
        for prompts, count, steps in ((PROMPTS, 100_000, 3), (10 * PROMPTS, 1_000_000, 2)):
            data = Path(folder, f"{count}.jsonl")
            with data.open("w") as file:
                file.writelines(lines[row % len(lines)] for row in range(count))
            ours = run_relax([*relax_flags("short", steps, device, prompts), "--prompt-data", data])
            figures = ours.mean("seconds"), ours.peak_gb[ROLES[0]], ours.start_s, ours.peak_gb["main"]
            rows.append([str(prompts * SAMPLES), f"{count:,}", *(f"{figure:.1f}" for figure in figures)])
    print_table(["Samples a step", "Rows of data", "Step s", "Trainer GB", "Start-up s", "Controller GB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--parts", nargs="+", choices=["steps", "engines", "scale"], default=["steps", "engines", "scale"]
    )
    parser.add_argument("--steps", type=int, default=5, help="the first is not counted")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="memory is the host's either way")
    arguments = parser.parse_args()
    if "steps" in arguments.parts:
        compare_steps(arguments.workloads, arguments.steps, arguments.device)
    if "engines" in arguments.parts:
        compare_engines(arguments.workloads, arguments.device)
    if "scale" in arguments.parts:
        compare_scale(arguments.device)


if __name__ == "__main__":
    main()
