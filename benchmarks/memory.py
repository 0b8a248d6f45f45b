"""Compares the trainers' estimated peak of tensor memory with the allocator's own, on small random models.

python -m benchmarks.memory [--gpus] [WORD ...]    # only the cases whose line has one of the WORDs
"""

import argparse
import tempfile

from tests.preflight.peaks import CASES, compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--gpus", action="store_true", help="One GPU a rank, in place of the CPU.")
    arguments = parser.parse_args()
    print("| Case | Measured MiB | Of that, the pass | Estimate | Off by | Rough estimate off by |")
    print("|---|---|---|---|---|---|")
    for case in (case for case in CASES if any(word in str(case) for word in arguments.words)):
        with tempfile.TemporaryDirectory() as folder:
            measured, counted, rough = compare(case, folder, gpus=arguments.gpus)
        share = 1 - sum(counted.state.values()) / measured
        print(
            f"| {case} | {measured / 2**20:.0f} | {share:.0%} | {counted.total / 2**20:.0f} "
            f"| {counted.total / measured - 1:+.1%}{' (not counted)' * (not counted.counted)} "
            f"| {rough.total / measured - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
