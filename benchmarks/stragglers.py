"""How often the doctor names a slow rank or engine, on simulated times that go through the code of a real run, and
what measuring costs a rank.

python -m benchmarks.stragglers
"""

import argparse
import contextlib
import time

import numpy as np

from relax.backends.protocols import Completion, Request, Sampling
from relax.backends.stragglers import RankTime, Stragglers
from relax.doctor import LiveDoctor

# Role, how many, the spread of one step's time, and how many of them are slow in a faulty run.
CELLS = [
    ("rank", 2, 0.1, 1),
    ("rank", 2, 0.3, 1),
    ("rank", 8, 0.1, 1),
    ("rank", 8, 0.3, 1),
    ("rank", 1000, 0.1, 8),
    ("engine", 2, 0.2, 1),
    ("engine", 16, 0.2, 1),
]
STEPS, SLOWDOWNS = 200, (1.25, 1.5, 2)
REQUEST = Request([0] * 100, [0], Sampling(4096))
TOKENS = np.zeros(4096, np.int32)


def rank_times(random: np.random.Generator, speeds: np.ndarray) -> list[RankTime]:
    """Rank 0 always has more tokens than the others, as the torch trainer's often does."""
    tokens = random.integers(900, 1100, len(speeds)) + 300 * (np.arange(len(speeds)) == 0)
    outside = tokens / 1000 * speeds
    seconds = 1.1 * outside.max()
    return [RankTime(seconds, own, count) for own, count in zip(outside.tolist(), tokens.tolist(), strict=True)]


def note_engines(stragglers: Stragglers, random: np.random.Generator, speeds: np.ndarray) -> None:
    """Engine 0 always has twice the load. A pass costs a fixed time, and some more for each response in it."""
    for slot, speed in enumerate(speeds):
        lengths = random.lognormal(5.5, 0.8, 8 if slot else 16).astype(int).clip(1, len(TOKENS))
        seconds = speed * (0.01 * lengths.max() + 0.001 * lengths.sum())
        answer = [[Completion(TOKENS[:length], TOKENS[:0], 0, "stop", seconds=seconds)] for length in lengths]
        stragglers.note_call(slot, 0.0, [REQUEST] * len(lengths), answer)


def simulate(role: str, count: int, spread: float, slow: range, slowdown: float, seed: int) -> list[str]:
    """The live doctor's warnings. Devices differ by 2% for good, and those in `slow` slow down half-way."""
    random, stragglers, doctor = np.random.default_rng(seed), Stragglers(stages=1), LiveDoctor({})
    own, warnings = random.normal(1, 0.02, count), []
    for step in range(1, STEPS + 1):
        speeds = own * random.lognormal(0, spread, count)
        speeds[slow] *= slowdown if step > STEPS // 2 else 1
        if role == "engine":
            note_engines(stragglers, random, speeds)
        metrics = stragglers.metrics(rank_times(random, speeds) if role == "rank" else [RankTime()])
        warnings += [f.explanation for f in doctor.observe(metrics | {"step": step}) if f.severity != "info"]
    return warnings


def names_one_of(warnings: list[str], slow: range) -> bool:
    return any(int(warning.split()[1]) in slow for warning in warnings)


def cost() -> None:
    import torch
    import torch.distributed as dist

    from relax.backends.distributed import init_distributed
    from relax.backends.protocols import Rank
    from relax.backends.rank_time import measuring

    def cpu_seconds(calls: int, measured: bool) -> float:
        began = time.thread_time()
        with measuring("cpu") if measured else contextlib.nullcontext():
            for _ in range(calls):
                dist.all_reduce(value)
        return time.thread_time() - began

    init_distributed(Rank(), 1, "gloo")
    value = torch.zeros(1)
    added = np.median([cpu_seconds(500, True) - cpu_seconds(500, False) for _ in range(31)]) / 500
    fixed = np.median([cpu_seconds(0, True) for _ in range(31)])
    print(f"A rank spends {fixed * 1e3:.2f} ms of CPU a step on measuring, and {added * 1e6:.1f} us a collective.")
    stragglers, times = Stragglers(stages=1), rank_times(np.random.default_rng(0), np.ones(1000))
    began = time.process_time()
    for _ in range(100):
        stragglers.metrics(times)
    print(f"The controller spends {(time.process_time() - began) * 10:.1f} ms a step on 1,000 ranks.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="for each cell")
    seeds = range(parser.parse_args().runs)
    for role, count, spread, faulty in CELLS if seeds else ():
        slow = range(count - faulty, count)
        false = sum(bool(simulate(role, count, spread, slow, 1, seed)) for seed in seeds)
        found = [
            sum(names_one_of(simulate(role, count, spread, slow, slowdown, seed), slow) for seed in seeds)
            for slowdown in SLOWDOWNS
        ]
        print(f"| {count:,} {role}s | {spread:.0%} | {false} | {' | '.join(map(str, found))} |", flush=True)
    cost()


if __name__ == "__main__":
    main()
