"""Asks a live run for another number of engines, through a file in its directory.

The command and the route both write it, so either works from wherever it can reach.
"""

import json
from pathlib import Path

from relax.errors import UsageError
from relax.record.layout import replace_file

FILE = "engines.json"
MAX_ENGINES = 4096


def request_engines(run_dir: Path, count: object) -> None:
    if type(count) is not int or not 1 <= count <= MAX_ENGINES:
        raise UsageError(f"the number of engines must be a whole number from 1 to {MAX_ENGINES}, not {count!r}.")
    replace_file(run_dir / FILE, json.dumps({"version": 1, "count": count}))


def requested_engines(run_dir: Path) -> int | None:
    try:
        count = json.loads((run_dir / FILE).read_bytes())["count"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return count if type(count) is int and 1 <= count <= MAX_ENGINES else None


def forget_request(run_dir: Path) -> None:
    (run_dir / FILE).unlink(missing_ok=True)
