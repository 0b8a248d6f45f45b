"""`relax explain`."""

import argparse
from pathlib import Path
from typing import Any

import yaml

from relax.cli.recorded import command, print_json
from relax.config.settings import Settings
from relax.explain.step import explain_step
from relax.explain.subject import open_run


def _change(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or (name := name.replace("-", "_")) not in Settings.model_fields:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE with the name of a setting")
    try:
        return name, yaml.safe_load(value)
    except yaml.YAMLError:
        return name, value


def explain(argv: list[str]) -> int:
    parser = command(
        "explain",
        "Finds the cause of a bad step or of a log-prob gap, by experiment on what the run kept. With neither --step "
        "nor --gap, it takes the worst step. It never changes the run. Exits with 1 if something is wrong, and with 0 "
        "if nothing is.",
        "runs/mine --step 212",
        "runs/mine --step 212 --set policy_loss=mended.py:loss",
        "runs/mine --gap",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="A run directory.")
    parser.add_argument("--gap", action="store_true", help="Say why the engine's and the trainer's log-probs differ.")
    parser.add_argument("--step", metavar="N", type=int, help="The step to run again, or with --gap, to examine.")
    parser.add_argument(
        "--set",
        metavar="NAME=VALUE",
        type=_change,
        action="append",
        default=[],
        help="Replace a setting of the run, such as hf_checkpoint if the model has moved. May be repeated.",
    )
    parser.add_argument("--trust-code", action="store_true", help="Use the code and servers that a copied run names.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    arguments = parser.parse_args(argv)
    run, changes = open_run(arguments.run), dict(arguments.set)
    if arguments.gap:
        from relax.explain.gap import explain_gap  # It imports torch, which a run with nothing kept does not need.

        found = explain_gap(run.path, arguments.step, changes, trust_code=arguments.trust_code)
    else:
        found = explain_step(run.path, arguments.step, changes, trust_code=arguments.trust_code)
    if arguments.json:
        print_json(found.as_json())
    else:
        print(found.as_text())
    return int(found.is_fault)
