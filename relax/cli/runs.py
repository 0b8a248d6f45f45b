"""relax metrics, ls, show and samples: what a run recorded."""

import argparse
import fnmatch
import heapq
import json
import logging
import math
import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from relax.config.flags import Parser
from relax.doctor import Diagnosis, diagnose
from relax.errors import UsageError, suggestion
from relax.record import Run, summary
from relax.record.layout import Row, flatten, plain, strict
from relax.record.run import is_run
from relax.record.table import Column
from relax.record.text import as_text, duration, moment, number, one_line, printable, table

logger = logging.getLogger(__name__)

RUN_HELP = "a run directory, ours or rlprobe's"
_STEPS_HELP = "one step, or a range such as 10-20, 10- or 0-20"
_SHOWN = (
    "reward_mean",
    "entropy_mean",
    "kl_mean",
    "grad_norm",
    "completion_len_mean",
    "truncation_rate",
    "step_time_s",
)
_SEARCH_DEPTH = 3


def command(name: str, description: str, *examples: str) -> Parser:
    return Parser(f"relax {name}", description, "\n".join(f"relax {name} {example}".strip() for example in examples))


def print_json(value: Any) -> None:
    print(json.dumps(strict(plain(value)), allow_nan=False))


def warn_of_problems(*runs: Run) -> None:
    for run in runs:
        for problem in run.problems:
            logger.warning("%s", printable(f"relax: {run.path}: {problem}"))


def metrics(arguments: list[str]) -> int:
    parser = command(
        "metrics",
        "Print a run's metrics, one JSON object a step. NaN and infinities are printed as null.",
        "runs/first | jq .reward_mean",
        "runs/first --steps 10-20 --only reward_mean 'eval.*'",
    )
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--steps", "--step", type=_step_range, help=_STEPS_HELP)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="print only these metrics; * matches anything")
    options = parser.parse_args(arguments)
    run = Run.open(options.run)
    rows = run.steps()
    if options.only and rows:
        wanted = {"step", *_matching(options.only, {name for row in rows for name in row})}
        rows = [{name: value for name, value in row.items() if name in wanted} for row in rows]
    for row in rows:
        if options.steps is None or row["step"] in options.steps:
            print_json(row)
    warn_of_problems(run)
    return 0


def _matching(patterns: list[str], names: set[str]) -> Iterator[str]:
    for pattern in patterns:
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            raise UsageError(f"the run has no metric {pattern!r}.{printable(suggestion(pattern, names))}")
        yield from matches


def _step_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)|(\d*)[-:](\d*)", text)
    if match:
        steps = range(int(match[1] or match[2] or 0), int(match[1] or match[3] or 2**53) + 1)
        if steps:
            return steps
    raise argparse.ArgumentTypeError(f"{text!r} is not {_STEPS_HELP}")


def ls(arguments: list[str]) -> int:
    parser = command("ls", "List the runs in a folder, the latest last.", "", "/shared/experiments --json")
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help="where to look, three levels deep (default: here)")
    parser.add_argument("--json", action="store_true", help="one JSON object a run")
    options = parser.parse_args(arguments)
    folders = [Path(folder).expanduser() for folder in options.folders or ["."]]
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a directory.")
    entries = [_entry(path) for folder in folders for path in _runs_under(folder, _SEARCH_DEPTH)]
    entries.sort(key=lambda entry: entry.get("updated") or 0)
    if not entries:
        logger.info("No runs in %s.", ", ".join(map(str, folders)))
    elif options.json:
        for entry in entries:
            print_json(entry)
    else:
        print(table([["RUN", "STATUS", "STEP", "REWARD", "DOCTOR", "UPDATED", "MODEL"], *map(_listed, entries)]))
    return 0


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    try:
        if is_run(folder):
            yield folder
        elif depth:
            inner = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and entry.name[0] != ".")
            for name in inner:
                yield from _runs_under(folder / name, depth - 1)
    except OSError as error:
        logger.warning("%s", printable(f"relax: cannot look in {folder}: {error.strerror}"))


def _entry(path: Path) -> Row:
    try:
        run = Run.open(path)
        diagnosis = diagnose(run)
    except UsageError as error:  # One run must not hide the others.
        logger.warning("%s", printable(f"relax: {error}"))
        return {"path": str(path), "status": "unreadable"}
    warn_of_problems(run)
    reward = summary.trend(run, "reward_mean")
    return {
        "path": str(path),
        "status": run.status,
        "last_step": summary.last_step(run),
        "reward_start": reward.start if reward else None,
        "reward_end": reward.end if reward else None,
        "findings": [finding.signature_id for finding in diagnosis.findings if finding.severity != "info"],
        "updated": summary.last_active(run),
        "model": summary.model_name(run),
    }


def _listed(entry: Row) -> list[str]:
    findings = entry.get("findings") or ["-"]
    start, end = entry.get("reward_start"), entry.get("reward_end")
    return [
        entry["path"],
        entry["status"],
        number(entry.get("last_step")),
        "-" if end is None else f"{start:.3g} -> {end:.3g}",
        findings[0] + (f" +{len(findings) - 1}" if len(findings) > 1 else ""),
        moment(entry.get("updated")),
        entry.get("model", ""),
    ]


def show(arguments: list[str]) -> int:
    parser = command("show", "Summarise a run: its trends, time, findings and last events.", "runs/first --settings")
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--settings", action="store_true", help="also print every setting and version")
    options = parser.parse_args(arguments)
    run = Run.open(options.run)
    facts = {
        "Run": str(run.path),
        "Status": run.status,
        "Steps": summary.progress(run),
        "Model": summary.model_name(run),
        "Started": moment(run.created),
    }
    sections = {
        "": table([[name, value] for name, value in facts.items() if value]),
        "Metrics, from the first tenth of the run to the last": _trends(run),
        "Time": _time(run),
        "Doctor": _findings(diagnose(run)),
        "Last events": table([_event(event) for event in run.events()[-8:]], "  "),
    }
    if options.settings:
        for title, values in (("Settings", run.settings), ("Versions", run.versions)):
            sections[title] = table([[k, as_text(v)] for k, v in flatten(values).items()], "  ")
    print("\n\n".join(f"{title}\n{body}".lstrip("\n") for title, body in sections.items() if body))
    warn_of_problems(run)
    return 0


def _trends(run: Run) -> str:
    trends = {name: summary.trend(run, name) for name in (_SHOWN[0], *summary.heldout_rewards(run), *_SHOWN[1:])}
    return table(
        [[name, number(t.start), "->", number(t.end), _spark(t.values)] for name, t in trends.items() if t], "  "
    )


def _spark(values: Column, width: int = 32) -> str:
    means = np.array([part.mean() for part in np.array_split(values.clip(-1e100, 1e100), min(width, len(values)))])
    heights = (means - means.min()) / max(np.ptp(means), 1e-9 * abs(means).max(), 1e-300)
    return "".join("▁▂▃▄▅▆▇█"[round(7 * height)] for height in heights)


def _time(run: Run) -> str:
    spent = summary.time_spent(run)
    if spent is None:
        return ""
    rows = [[phase, duration(seconds), f"{seconds / spent.total:4.0%}"] for phase, seconds in spent.phases.items()]
    return table([*rows, ["total", duration(spent.total), "(the phases overlap)" if spent.overlap else ""]], "  ")


def _findings(diagnosis: Diagnosis) -> str:
    lines = [finding.line() for finding in diagnosis.findings] or ["No findings."]
    if diagnosis.not_judged:
        lines.append(f"Signatures not judged: {len(diagnosis.not_judged)}. relax doctor says why.")
    return "\n".join(f"  {printable(line)}" for line in lines)


def _event(event: Row) -> list[str]:
    step = "" if event["step"] is None else f"step {event['step']}"
    return [moment(event.get("timestamp")), one_line(event["kind"]), step, one_line(summary.event_details(event), 140)]


def samples(arguments: list[str]) -> int:
    parser = command(
        "samples",
        "Print a run's recorded samples. With no option to choose them, those of the last step that has any.",
        "runs/first --steps 40",
        "runs/first --worst 5 --grep 'I cannot'",
        "runs/first --steps 0- --json > samples.jsonl",
    )
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--steps", "--step", type=_step_range, help=_STEPS_HELP)
    parser.add_argument("--grep", metavar="TEXT", help="only those whose prompt or response has this text, in any case")
    limit = parser.add_mutually_exclusive_group()
    limit.add_argument("--best", type=_count, metavar="N", help="the N with the highest reward")
    limit.add_argument("--worst", type=_count, metavar="N", help="the N with the lowest reward")
    limit.add_argument("--limit", type=_count, metavar="N", help="the first N")
    parser.add_argument("--json", action="store_true", help="one JSON object a sample")
    options = parser.parse_args(arguments)
    run = Run.open(options.run)
    printed = 0
    for sample in _chosen(run, options):
        printed += 1
        if options.json:
            print_json(sample)
        else:
            print(_sample_text(sample))
    if not printed:
        recorded = run.sampled_steps()
        logger.info(
            "%s",
            f"No sample matches. Steps {recorded[0]} to {recorded[-1]} have some."
            if recorded
            else "The run has no samples.",
        )
    warn_of_problems(run)
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1")
    return int(text)


def _chosen(run: Run, options: argparse.Namespace) -> Iterable[Row]:
    if not (options.steps or options.grep or options.best or options.worst or options.limit):
        recorded = run.sampled_steps()
        if len(recorded) > 1:
            logger.info("The last of %d steps with samples; --steps 0- prints them all.", len(recorded))
        return run.samples(recorded[-1:])
    found = run.iter_samples(options.steps)
    if options.grep:
        text = options.grep.casefold()
        found = (s for s in found if any(text in as_text(s.get(key, "")).casefold() for key in ("prompt", "response")))
    if options.best or options.worst:
        scored = (s for s in found if isinstance(s.get("reward"), int | float) and not math.isnan(s["reward"]))
        pick = heapq.nlargest if options.best else heapq.nsmallest
        return pick(options.best or options.worst, scored, key=lambda sample: sample["reward"])
    return islice(found, options.limit)


def _sample_text(sample: Row) -> str:
    """The model's words are indented, so that none of them can pass for a heading."""
    facts = summary.sample_facts(sample)
    lines = [f"step {sample['step']}  reward {number(sample.get('reward'))}  " + "  ".join(facts)]
    for key in ("prompt", "response", "label"):
        if sample.get(key) is not None:
            lines.append(f"  {key:10}" + textwrap.indent(as_text(sample[key]), " " * 12, lambda line: True)[12:])
    return "\n".join(line.rstrip() for line in lines) + "\n"
