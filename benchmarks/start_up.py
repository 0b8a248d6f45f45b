"""Seconds from the command to the first step of a tiny model, in one process and on Ray.

Example: .venv/bin/python -m benchmarks.start_up
"""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.harness import WORKLOADS, print_table, run_relax
from tests.tiny import save_tiny_model

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--hf-checkpoint", save_tiny_model(Path(folder)), "--prompt-data", WORKLOADS["short"][0]]
        flags += ["--rm-type", "f1", "--num-rollout", 2, "--rollout-max-response-len", 8]
        here, on_ray = (median(run_relax(flags + more).start_s for _ in range(3)) for more in (["--in-process"], []))
    print_table(["In one process s", "On Ray s", "Share"], [[f"{here:.1f}", f"{on_ray:.1f}", f"{here / on_ray:.0%}"]])
