"""Times `relax plan` for DeepSeek-V3, of 671B parameters, from the start of its process to its end.

python -m benchmarks.memory_plan
"""

import os
import subprocess
import sys
import time

LENGTHS = "--rollout-max-prompt-len 2048 --rollout-max-response-len 8192 --rollout-batch-size 32"
# Nothing fits the first, so the command also searches for a number of GPUs that would do.
CLUSTERS = ((16, 80), (128, 80), (256, 141), (1024, 80))


def _children_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    print("| GPUs | Exit status | Seconds | CPU seconds |\n|---|---|---|---|")
    for gpus, size in CLUSTERS:
        words = f"-m relax plan deepseek-V3 --gpus {gpus} --gpu-memory-gb {size} {LENGTHS}".split()
        started, cpu = time.perf_counter(), _children_cpu()
        status = subprocess.run([sys.executable, *words], capture_output=True).returncode
        seconds = f"{time.perf_counter() - started:.1f} | {_children_cpu() - cpu:.1f}"
        print(f"| {gpus} of {size} GB | {status} | {seconds} |", flush=True)


if __name__ == "__main__":
    main()
