"""Scores the doctor on runs from rlprobe's generator, beside rlprobe's own doctor.

    python -m venv /tmp/rlprobe && /tmp/rlprobe/bin/pip install rlprobe==0.1.0
    python benchmarks/doctor_rlprobe.py /tmp/rlprobe/bin/python --seed 2

Lengths, onsets and the generator's seeds are drawn from --seed. The manifests, which name the fault, are blanked before
either doctor reads a run. A fault counts as found if its signature is a warning or critical.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from relax.doctor import diagnose
from relax.record import Run

SIGNATURES = """KL_BLOWUP ENTROPY_COLLAPSE REWARD_HACK_LENGTH FORMAT_GAMING CLIP_SATURATION DEGENERATE_GROUPS
ADV_COLLAPSE VALUE_DIVERGENCE GRAD_PATHOLOGY TRUNCATION_STARVE REPETITION_SPIRAL REWARD_STD_DEATH
REF_POLICY_DRIFT_ASYMMETRY THROUGHPUT_ROT"""

# Runs in rlprobe's environment: writes each case, and prints what rlprobe's doctor makes of it.
GENERATE = """
import json, sys
from rlprobe.doctor import diagnose
from rlprobe.testing.synth import generate_run

for case in json.load(sys.stdin):
    fault = case["fault"] and case["fault"].lower().replace("ref_policy", "ref")
    shape = {"n_steps": case["steps"], "onset_frac": case["onset"], "algorithm": case["algorithm"]}
    run = generate_run(case["path"], fault, seed=case["seed"], **shape)
    manifest = json.loads((run / "manifest.json").read_text()) | {"environment": {}, "notes": "", "run_id": "run"}
    (run / "manifest.json").write_text(json.dumps(manifest))
    print(json.dumps([finding.model_dump(mode="json") for finding in diagnose(run)]))
"""


def draw_cases(folder: Path, seed: int, each: int) -> list[dict]:
    draw = random.Random(seed)
    faults = [*SIGNATURES.split(), None, None, None] * each
    return [
        {
            "path": str(folder / str(i)),
            "fault": fault,
            "steps": round(10 ** draw.uniform(2, 3)),
            "onset": draw.uniform(0.3, 0.85),
            "seed": draw.randrange(10**6),
            "algorithm": "ppo" if fault is None and i % 2 else None,
        }
        for i, fault in enumerate(faults)
    ]


def score(name: str, cases: list[dict], answers: list[list[dict]], verbose: bool) -> None:
    errors, found, false_alarms, first = [], 0, 0, 0
    for case, findings in zip(cases, answers, strict=True):
        onsets = {f["signature_id"]: f["first_step"] for f in findings if f["severity"] != "info"}
        if case["fault"] in onsets:
            found += 1
            first += findings[0]["signature_id"] == case["fault"]
        if onsets.get(case["fault"]) is not None:  # rlprobe does not always give an onset.
            errors.append(abs(onsets[case["fault"]] / case["steps"] - case["onset"]))
        false_alarms += case["fault"] is None and bool(onsets)
        if verbose and set(onsets) != {case["fault"]} - {None}:
            print(f"  {case['fault']}, {case['steps']} steps, onset {case['onset'] * case['steps']:.0f}: {onsets}")
    faulty = sum(case["fault"] is not None for case in cases)
    print(
        f"{name}: found {found} of {faulty} ({first} ranked first); "
        f"warned on {false_alarms} of {len(cases) - faulty} healthy runs; onset error: "
        f"median {statistics.median(errors):.1%}, 90th percentile {statistics.quantiles(errors, n=10)[-1]:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="an interpreter that has rlprobe")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--each", type=int, default=20, help="runs of each fault (and 3 times as many healthy)")
    parser.add_argument("--verbose", action="store_true", help="print each run with a finding too few or too many")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = draw_cases(Path(folder), options.seed, options.each)
        theirs = subprocess.check_output([options.python, "-c", GENERATE], input=json.dumps(cases), text=True)
        ours = [[finding.to_json() for finding in diagnose(Run.open(case["path"])).findings] for case in cases]
    score("relax", cases, ours, options.verbose)
    score("rlprobe", cases, [json.loads(line) for line in theirs.splitlines()], verbose=False)


if __name__ == "__main__":
    main()
