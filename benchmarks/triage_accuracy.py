"""Scores triage on folders of labelled logs: python benchmarks/triage_accuracy.py [FOLDER ...].

A folder has a `cases.jsonl`, whose rows give a `file`, its `cause`, and a `root_line`: a part of the line to show.
"""

import argparse
import json
from pathlib import Path

from relax.logs.triage import triage

SETS = sorted(path.parent for path in Path(__file__).parents[1].glob("tests/logs/*/cases.jsonl"))


def score(folder: Path) -> None:
    cases = [json.loads(line) for line in (folder / "cases.jsonl").read_text().splitlines()]
    causes = lines = 0
    for case in cases:
        found = triage([(folder / case["file"]).read_bytes()])
        right_cause, right_line = found.cause == case["cause"], (case["root_line"] or "") in (found.line or "")
        causes, lines = causes + right_cause, lines + right_line
        if not (right_cause and right_line):
            print(f"  {case['file']}: {found.cause}, labelled {case['cause']}: {(found.line or '')[:160]}")
    print(f"{folder.name}: of {len(cases)} logs, {causes} have the right cause and {lines} the right line")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=SETS)
    for folder in parser.parse_args().folders:
        score(folder)


if __name__ == "__main__":
    main()
