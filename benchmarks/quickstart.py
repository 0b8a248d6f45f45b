"""Runs the quick start on three seeds, and prints what it learned, how long it took and what the doctor says.

Example: .venv/bin/python -m benchmarks.quickstart runs/seeds
"""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.harness import ROOT, print_table, watch
from relax.doctor import diagnose
from relax.record import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to relax train.")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1234, 1, 2])
    options, flags = parser.parse_known_args()
    command, rows = [sys.executable, "-m", "relax", "train", ROOT / "configs/quickstart.yaml", *flags], []
    for seed in options.seeds:
        started, run_dir = time.perf_counter(), options.out / f"seed-{seed}"
        watch([*command, "--seed", seed, "--run-dir", run_dir])
        whole, run = time.perf_counter() - started, Run.open(run_dir)
        first, *_, last = steps = run.steps()
        accuracy = [f"{row['eval.held_out.pass@1']:.1%}" for row in (first, last)]
        training = sum(row["step_time_s"] for row in steps[1:])
        warnings = [finding.signature_id for finding in diagnose(run).findings if finding.severity != "info"]
        rows.append([str(seed), *accuracy, f"{training:.0f}", f"{whole:.0f}", ", ".join(warnings) or "none"])
    print_table(["Seed", "Before", "After", "Training s", "Whole command s", "Doctor's warnings"], rows)


if __name__ == "__main__":
    main()
