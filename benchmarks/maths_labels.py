"""Scores a maths set's own labels: python benchmarks/maths_labels.py FILE [--label-key answer] [--show]

Each label in a box should score 1. With one of its numbers raised by 1, each in turn, it should score 0.
"""

import argparse
import re
import time

from relax.config.data import DataSettings
from relax.data.rows import Rows
from relax.rewards import score


def changed(label: str) -> list[str]:
    """A label without numbers gets one added."""
    numbers = list(re.finditer(r"\d+", label))
    return [f"{label[: n.start()]}{int(n[0]) + 1:0{len(n[0])}d}{label[n.end() :]}" for n in numbers] or [f"{label} + 1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--input-key", default="problem")
    parser.add_argument("--label-key", default="answer")
    parser.add_argument("--show", action="store_true", help="Print each wrong score.")
    options = parser.parse_args()
    rows = Rows(options.file, DataSettings(input_key=options.input_key, label_key=options.label_key))
    labels = [row.label[0] if isinstance(row.label, list) else row.label for row in rows if row.label]
    labels = [label.rpartition("####")[2].strip() for label in labels]
    for name, expected, answers in (("Own label", 1, lambda label: [label]), ("Changed label", 0, changed)):
        cases, started = [(answer, label) for label in labels for answer in answers(label)], time.perf_counter()
        wrong = [case for case in cases if score("math", f"So it is $\\boxed{{{case[0]}}}$.", case[1]) != expected]
        each = (time.perf_counter() - started) / len(cases) * 1000
        print(f"{name}: {len(cases) - len(wrong):,} of {len(cases):,} score {expected}, in {each:.1f} ms each")
        for answer, label in wrong * options.show:
            print(f"  {answer}   against   {label}")


if __name__ == "__main__":
    main()
