"""relax doctor, watch and synth."""

import argparse
import json
import logging
import os
import shlex
import shutil
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from relax.config.doctor import Thresholds, read_thresholds
from relax.config.files import read_mapping
from relax.config.flags import Parser
from relax.doctor import Diagnosis, Finding, diagnose
from relax.doctor.synth import FAULTS, synthesize
from relax.errors import UsageError, suggestion
from relax.record import Run
from relax.record.run import is_run
from relax.record.text import number, one_line

logger = logging.getLogger(__name__)

WEBHOOK_VARIABLE = "RELAX_WEBHOOK_URL"


def doctor(arguments: list[str]) -> int:
    parser = Parser(
        "relax doctor",
        "Finds what went wrong in a run. The exit status is 1 if a finding is critical.",
        "relax doctor runs/first --threshold kl=1.0",
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run directory, of Relax or of rlprobe")
    parser.add_argument("--json", action="store_true", help="print the findings as a JSON list, worst first")
    _add_thresholds(parser)
    parser.add_argument("--list-thresholds", action="store_true", help="print the defaults, as a file for --thresholds")
    options = parser.parse_args(arguments)
    if options.list_thresholds:
        for name, field in Thresholds.model_fields.items():
            print(f"{name}: {field.default}  # {field.description}")
        return 0
    if options.run is None:
        parser.error("name the run directory: RUN")
    overrides = _overrides(options)
    run = Run.open(options.run)
    diagnosis = diagnose(run, overrides)
    if options.json:
        print(json.dumps([finding.to_json() for finding in diagnosis.findings], indent=2))
        for line in filter(None, [diagnosis.solved, *_caveats(diagnosis)]):
            logger.info("%s", line)
    else:
        blocks = [
            _headline(run, diagnosis),
            _wrap("", str(diagnosis.solved or "")),
            *map(_describe, diagnosis.findings),
        ]
        blocks.append("\n".join(_caveats(diagnosis)))
        print("\n\n".join(filter(None, blocks)))
    return int(diagnosis.critical)


def watch(arguments: list[str]) -> int:
    from relax.doctor.watch import Watcher, Webhook  # The other commands need no HTTP client.

    parser = Parser(
        "relax watch",
        "Follows a run until it ends, and prints each finding as it appears or becomes worse.\n"
        "The exit status is 1 if a finding is critical at the end, or the run failed, died or was halted.",
        "relax watch runs/first --wait --webhook https://chat.example.com/hooks/ID",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory, of Relax or of rlprobe")
    parser.add_argument("--json", action="store_true", help="print one JSON object a finding")
    parser.add_argument(
        "--webhook",
        metavar="URL",
        default=os.environ.get(WEBHOOK_VARIABLE) or None,
        help=f"post warnings, critical findings and the run's end here (default: ${WEBHOOK_VARIABLE})",
    )
    parser.add_argument("--interval", type=float, default=2.0, metavar="SECONDS", help="between looks (default: 2)")
    parser.add_argument("--wait", action="store_true", help="if the run has not begun, wait for it")
    _add_thresholds(parser)
    options = parser.parse_args(arguments)
    if not 0 < options.interval <= 86400:
        raise UsageError(f"--interval takes more than 0 seconds and at most a day, not {options.interval:g}.")
    overrides, path = _overrides(options), options.run.expanduser()
    webhook = None if options.webhook is None else Webhook(options.webhook, path.resolve().name)
    if options.wait and not is_run(path):
        logger.info("Waiting for %s to begin.", path)
        while not is_run(path):
            time.sleep(options.interval)
    watcher = Watcher(path, overrides)
    logger.info("Watching %s.", path)
    told_solved = False
    for new_findings in watcher.follow(options.interval):
        solved = watcher.diagnosis.solved
        if solved and not told_solved and (solved.long_ago or watcher.ended):
            told_solved = True
            print(solved, file=sys.stderr if options.json else sys.stdout, flush=True)
        for finding in new_findings:
            print(json.dumps(finding.to_json()) if options.json else _describe(finding) + "\n", flush=True)
            if webhook and finding.severity != "info":
                webhook.finding(finding)
        if webhook:
            webhook.send()
    logger.info("The run has ended: %s. %s", one_line(watcher.status), _headline(watcher.run, watcher.diagnosis))
    if webhook:
        webhook.ended(watcher.status)
        webhook.close()
    return int(watcher.diagnosis.critical or watcher.status in ("failed", "died", "halted"))


def synth(arguments: list[str]) -> int:
    parser = Parser(
        "relax synth",
        "Invents a run, healthy or with one fault, to try the other commands on.",
        "relax synth runs/demo --fault ENTROPY_COLLAPSE && relax doctor runs/demo",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="the directory to make")
    parser.add_argument("--fault", "--pathology", metavar="SIGNATURE", help=f"one of {', '.join(FAULTS)}")
    parser.add_argument("--steps", "--n-steps", type=int, default=300, help="the run's length (default: 300)")
    parser.add_argument("--onset", type=float, default=0.5, help="share of the run before the fault (default: 0.5)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the noise (default: 0)")
    options = parser.parse_args(arguments)
    fault = None if options.fault is None else options.fault.upper().replace("-", "_")
    if fault is not None and fault not in FAULTS:
        raise UsageError(f"there is no fault {options.fault!r}.{suggestion(fault, FAULTS)} See relax synth --help.")
    if not 1 <= options.steps <= 1_000_000:
        raise UsageError(f"--steps takes 1 to 1,000,000, not {options.steps}.")
    if not 0 <= options.onset < 1:
        raise UsageError(f"--onset is a share of the run, from 0 to below 1, not {options.onset:g}.")
    if options.seed < 0:
        raise UsageError(f"--seed takes a whole number from 0, not {options.seed}.")
    path = options.run.expanduser()
    onset = synthesize(path, fault, steps=options.steps, onset=options.onset, seed=options.seed)
    what = f"with {fault} from step {onset}" if fault else "all healthy"
    logger.info("Wrote %d invented steps, %s. Next: relax doctor %s", options.steps, what, shlex.quote(str(path)))
    return 0


def _add_thresholds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threshold", action="append", default=[], metavar="NAME=VALUE", help="override one threshold")
    parser.add_argument("--thresholds", type=Path, metavar="FILE", help="override thresholds from a YAML or JSON file")


def _overrides(options: argparse.Namespace) -> dict[str, Any]:
    given: dict[str, Any] = {}
    if options.thresholds:
        for name, (value, place) in read_mapping(options.thresholds.expanduser(), "kl: 0.5").items():
            given |= _checked({name: value}, place)
    for entry in options.threshold:
        name, equals, value = entry.partition("=")
        if not equals:
            raise UsageError(f"--threshold takes NAME=VALUE, such as kl=1.0, not {entry!r}.")
        given |= _checked({name.strip().replace("-", "_"): value}, "--threshold")
    return given


def _checked(given: dict[str, Any], source: str) -> dict[str, Any]:
    try:
        read_thresholds(given)
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None
    return given


def _headline(run: Run, diagnosis: Diagnosis) -> str:
    severities = [finding.severity for finding in diagnosis.findings]
    found = ", ".join(f"{severities.count(severity)} {severity}" for severity in dict.fromkeys(severities))
    judged = f"{diagnosis.judged} of {diagnosis.judged + len(diagnosis.not_judged)}"
    steps = run.columns()["step"]
    extent = f"steps {steps[0]:.0f} to {steps[-1]:.0f}" if len(steps) else "no steps"
    return f"{one_line(run.name)}: {extent}; {judged} signatures judged; {found or 'no findings'}."


def _describe(finding: Finding) -> str:
    span = f"steps {finding.first_step} to {finding.last_step}"
    lines = [_wrap("", finding.explanation)]
    lines += [_wrap("evidence", str(evidence)) for evidence in finding.evidence]
    for sample in finding.samples:
        response = one_line(sample.get("response", ""), 60)
        lines.append(f"  sample    step {sample['step']}, reward {number(sample.get('reward'))}: {response}")
    lines += [_wrap("try", action) for action in finding.suggested_actions]
    title = f"{finding.severity.upper()} {finding.signature_id}, {span}, confidence {finding.confidence:.2f}"
    return "\n".join([title, *lines])


def _wrap(label: str, text: str) -> str:
    lead = f"  {label:10}" if label else "  "
    width = min(max(shutil.get_terminal_size((120, 0)).columns, 60), 120)
    return textwrap.fill(
        one_line(text, 1000), width, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
    )


def _caveats(diagnosis: Diagnosis) -> list[str]:
    lines = [f"  {name}: {one_line(reason, 300)}" for name, reason in diagnosis.not_judged.items()]
    notes = [f"Note: {one_line(note, 300)}." for note in diagnosis.notes]
    unmoved = [diagnosis.unmoved_reward] if diagnosis.unmoved_reward else []
    return unmoved + (["Not judged:", *lines] if lines else []) + notes
