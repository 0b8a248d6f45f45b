"""Times `relax doctor` on a long run, and the live doctor at its start and its end.

python benchmarks/doctor_speed.py
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from relax.doctor.live import LiveDoctor
from relax.doctor.synth import synthesize
from relax.record import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        synthesize(Path(folder), "ENTROPY_COLLAPSE", steps=steps)
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            done = subprocess.run([sys.executable, "-m", "relax", "doctor", folder, "--json"], capture_output=True)
            seconds.append(time.perf_counter() - began)
        found = [finding["signature_id"] for finding in json.loads(done.stdout)]
        print(f"relax doctor, {steps:,} steps, start-up included: {statistics.median(seconds):.2f} s; found {found}")
        run = Run.open(folder)
        rows = run.steps()
    for known in (0, steps - 200):
        doctor = LiveDoctor(run.settings)
        doctor.preload(rows[:known])
        began = time.perf_counter()
        for row in rows[known : known + 200]:
            doctor.observe(row)
        print(f"live, the 200 steps after {known:,}: {(time.perf_counter() - began) * 5:.2f} ms a step")


if __name__ == "__main__":
    main()
