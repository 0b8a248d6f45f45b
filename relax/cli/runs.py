"""relax metrics, ls and show: what a run recorded."""

import fnmatch
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from relax.cli.recorded import RUN_HELP, STEPS_HELP, command, print_json, step_range, warn_of_problems
from relax.doctor import Diagnosis, diagnose
from relax.errors import UsageError, suggestion
from relax.record import Run, sources, summary
from relax.record.layout import Row, flatten
from relax.record.run import is_run
from relax.record.table import Column
from relax.record.text import as_text, duration, moment, number, one_line, printable, table, with_error

logger = logging.getLogger(__name__)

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
_SOURCES_SHOWN = 12


def metrics(arguments: list[str]) -> int:
    parser = command(
        "metrics",
        "Print a run's metrics, one JSON object a step. NaN and infinities are printed as null.",
        "runs/first | jq .reward_mean",
        "runs/first --steps 10-20 --only reward_mean 'eval.*'",
    )
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--steps", "--step", type=step_range, help=STEPS_HELP)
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
        print(table([["RUN", "STATUS", "STEP", "REWARD", "DOCTOR", "UPDATED", "MODEL"], *map(_table_row, entries)]))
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


def _table_row(entry: Row) -> list[str]:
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
    by_source = [sources.REWARD + name for name in sources.by_share(run.columns())]
    names = (_SHOWN[0], *by_source[:_SOURCES_SHOWN], *summary.heldout_rewards(run), *_SHOWN[1:])
    trends = {name: trend for name in names if (trend := summary.trend(run, name))}
    rows = [
        [name, number(t.start), "->", with_error(t.end, t.error), _sparkline(t.values)] for name, t in trends.items()
    ]
    rest = len(by_source) - _SOURCES_SHOWN
    return table(rows, "  ") + (f"\n  Smaller sources left out: {rest}. relax report shows all." if rest > 0 else "")


def _sparkline(values: Column, width: int = 32) -> str:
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
    if diagnosis.solved:
        lines.insert(0, str(diagnosis.solved))
    if diagnosis.not_judged:
        lines.append(f"Signatures not judged: {len(diagnosis.not_judged)}. relax doctor says why.")
    return "\n".join(f"  {printable(line)}" for line in lines)


def _event(event: Row) -> list[str]:
    step = "" if event["step"] is None else f"step {event['step']}"
    return [moment(event.get("timestamp")), one_line(event["kind"]), step, one_line(summary.event_details(event), 140)]
