"""Trains a tiny model of each family through `relax train`, on Megatron at TP=2, with each engine that can run it."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table
from tests.families import FAMILIES, WITH_EXPERTS
from tests.test_backend_pairs import LIMIT, MEGATRON, REPLAY, drift_per_step, train

NEED_A_GPU_IN_SGLANG = ("qwen3_5", "qwen3_next", "gpt_oss")
# SGLang ignores these families' windows.
NO_WINDOW = {"mistral": {"sliding_window": None}, "qwen2": {"use_sliding_window": False}}


def largest_gap(family: str, engine: str) -> float:
    flags = f"{MEGATRON} --tensor-model-parallel-size 2 --rollout-backend {engine} {REPLAY * (family in WITH_EXPERTS)}"
    with tempfile.TemporaryDirectory() as scratch:
        steps, _ = train(Path(scratch), family, flags, **NO_WINDOW.get(family, {}) if engine == "sglang" else {})
        assert drift_per_step(Path(scratch)) > 20 * LIMIT, "a missed update would not have shown"
    return max(step["logprob_gap_max"] for step in steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    rows, gaps = [], []
    for family in parser.parse_args().families:
        engines = ["torch"] if family.startswith(NEED_A_GPU_IN_SGLANG) else ["torch", "sglang"]
        gaps += (own := [largest_gap(family, engine) for engine in engines])
        rows.append([family, *(f"{gap:.1e}" for gap in own), "needs a GPU"][:3])
    print_table(["Family", "torch engine", "SGLang"], rows)
    return 0 if max(gaps) < LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
