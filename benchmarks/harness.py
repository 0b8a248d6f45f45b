"""What the benchmarks of whole runs share."""

import contextlib
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import psutil

from relax.record import Run

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = {  # The prompts, and the most tokens in a response.
    "short": (ROOT / "configs/data/orders_train.jsonl", 16),
    "long_prompt": (ROOT / "benchmarks/workloads/long_prompt.jsonl", 16),
    "long_response": (ROOT / "benchmarks/workloads/long_response.jsonl", 96),
}
PROMPTS, SAMPLES = 4, 8
ROLES = ("ray::TrainerActor", "ray::EngineActor")


@dataclass
class Measured:
    steps: list[dict[str, Any]]
    """All but the first, which warms up."""
    peak_gb: dict[str, float]
    start_s: float = 0.0

    def mean(self, name: str) -> float:
        return mean(step[name] for step in self.steps)

    @property
    def roles_gb(self) -> float:
        """The two peaks, less the shared memory that is in both: it holds their one copy of the weights."""
        return sum(self.peak_gb[role] for role in ROLES) - min(self.peak_gb[f"{role} shared"] for role in ROLES)


def _status_gb(process: psutil.Process, field: str) -> float:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 / 1e9 for line in lines if line.startswith(field)), 0)


def watch(
    command: list[Any],
    env: dict[str, str] | None = None,
    seconds: float = math.inf,
    enough: Callable[[], bool] = lambda: False,
) -> tuple[str, dict[str, float]]:
    """Runs a command. Returns its output, and the peak GB of the process itself (`main`) and of each role.

    It is killed after `seconds`, which is a failure, or once there is `enough`, which is none.
    """
    peaks, deadline = dict[str, float](), time.monotonic() + seconds
    with tempfile.TemporaryFile("w+") as log:
        main = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT, env=env)
        watched = {"main": main}
        while main.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                if len(watched) <= len(ROLES):
                    for child in main.children(recursive=True):
                        watched |= {role: child for role in ROLES if "".join(child.cmdline()).startswith(role)}
                for name, process in watched.items():
                    # VmHWM is the kernel's own high-water mark of resident memory, which no sampling can miss.
                    for key, field in ((name, "VmHWM"), (f"{name} shared", "RssShmem")):
                        peaks[key] = max(peaks.get(key, 0), _status_gb(process, field))
            time.sleep(0.5)
            if time.monotonic() > deadline or enough():
                main.kill()
        log.seek(0)
        output = log.read()
    if main.returncode and not enough():
        sys.exit(f"{command} {'ran out of time' if time.monotonic() > deadline else 'failed'}:\n{output}")
    return output, peaks


def run_relax(flags: list[Any], *, module: str = "relax", seconds: float = math.inf, last_step: int = 0) -> Measured:
    """With `last_step`, the run is killed after that step, so that no time goes into its checkpoint."""
    with tempfile.TemporaryDirectory() as run_dir:
        launched, metrics = time.time(), Path(run_dir, "metrics.jsonl")

        def enough() -> bool:
            return bool(last_step) and metrics.exists() and metrics.read_text().count("\n") >= last_step

        _, peaks = watch([sys.executable, "-m", module, "train", *flags, "--run-dir", run_dir], None, seconds, enough)
        first, *rest = [row for row in Run.open(run_dir).steps() if row["step"]]
    # From one step's end to the next: unlike step_time_s, this leaves nothing out.
    for before, row in zip([first, *rest], rest, strict=False):
        row["seconds"] = row["timestamp"] - before["timestamp"]
    return Measured(rest, peaks, first["timestamp"] - first["step_time_s"] - launched)


def run_trl(options: dict[str, Any], env: dict[str, str] | None = None, seconds: float = math.inf) -> Measured:
    """`options` are the arguments of `main` in trl_baseline.py."""
    output, peaks = watch([sys.executable, "-m", "benchmarks.trl_baseline", json.dumps(options)], env, seconds)
    return Measured([json.loads(row) for row in re.findall(r"(?m)^STEP (.*)", output)[1:]], peaks)


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def print_table(columns: list[str], rows: list[list[str]]) -> None:
    for line in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(line)} |")
    print(flush=True)
