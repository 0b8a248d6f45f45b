"""Speed and peak memory of `relax triage` on large logs: python benchmarks/triage_speed.py [--megabytes 1000]."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

MB = 1_000_000
PROSE = "so the sum of both sides is even and we must check that no error remains in this case before we go on"
# Some thousands of English words, as often as Python's reference uses them.
WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha() and word.islower()]
FAILURE = """\
(Trainer pid=71) Traceback (most recent call last):
(Trainer pid=71)   File "/usr/lib/python3.12/site-packages/torch/autograd/graph.py", line 829, in backward
(Trainer pid=71) torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.27 GiB.
"""
Lines = Callable[[random.Random, int], str]


def engine(rng: random.Random, index: int) -> str:
    return (
        f"\x1b[36m(SGLangEngine pid={rng.randrange(100, 164)})\x1b[0m "
        f"[2026-03-01 10:{index % 60:02}:07 TP0] Decode batch, "
        f"#running-req: {rng.randrange(256)}, #token: {rng.randrange(10**5)}, token usage: {rng.random():.2f}, "
        f"cuda graph: True, gen throughput (token/s): {rng.random() * 9000:.2f}, #queue-req: 0\n"
    )


def sample(rng: random.Random, index: int) -> str:
    text = " ".join(rng.choices(PROSE.split(), k=120))
    return f"(Rollout pid=9) First rollout sample: ['{text}\\nValueError: no such sum'], reward: {index % 2}\n"


def prose(rng: random.Random, index: int) -> str:
    return f"(Rollout pid=9) {' '.join(rng.choices(WORDS, k=20))}\n"


def retry(rng: random.Random, index: int) -> str:
    return f"(Rollout pid=9) Error: Connection refused, retrying... (attempt {index}, id={rng.getrandbits(64):x})\n"


def step(rng: random.Random, index: int) -> str:
    return f"(Trainer pid=71) step {index}: {{'train/loss': {rng.random():.5f}, 'train/grad_norm': 0.4}}\n"


def generation(rng: random.Random, index: int) -> str:
    return sample(rng, index) if index % 50 == 0 else engine(rng, index)


def training(rng: random.Random, index: int) -> str:
    return step(rng, index) if index % 500 == 0 else (retry if index % 20 == 1 else generation)(rng, index)


# Name: (its lines, the size of one more line that stands in the middle).
SHAPES: dict[str, tuple[Lines, int]] = {
    "training": (training, 0),
    "training, with a 100 MB line": (training, 100 * MB),
    "generation, and no step": (generation, 0),
    "varied prose, and no step": (prose, 0),
    "a storm of retries": (retry, 0),
}


def write(path: Path, lines: Lines, size: int, long_line: int) -> None:
    rng = random.Random(0)
    # Making every line anew would take ten times as long as reading it. This is far more than triage holds at once.
    stretch = "".join(lines(rng, index) for index in range(100_000)).encode()
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(stretch)
            if long_line and file.tell() > size // 2:
                file.writelines(b"x" * MB for _ in range(long_line // MB))
                file.write(b"\n")
                long_line = 0
        file.write(FAILURE.encode())


def measure(path: Path) -> tuple[str, float, float, float]:
    """The cause, the seconds, the CPU seconds and the peak megabytes of the whole command."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "relax", "triage", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        cause = json.loads(process.stdout.read())["cause"]
        usage = os.wait4(process.pid, 0)[2]
    return cause, time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size = parser.parse_args().megabytes * MB
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for name, (lines, long_line) in SHAPES.items():
            write(path, lines, size, long_line)
            cause, seconds, cpu_seconds, peak = measure(path)
            megabytes = path.stat().st_size / MB
            print(
                f"{name:30} {megabytes:5.0f} MB {megabytes / seconds:5.0f} MB/s  "
                f"{megabytes / cpu_seconds:5.0f} MB per CPU second  peak {peak:3.0f} MB  {cause}",
                flush=True,
            )


if __name__ == "__main__":
    main()
