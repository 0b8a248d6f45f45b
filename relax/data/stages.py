"""Turns a chat or preference set into the rows of each stage of RLHF."""

from collections.abc import Iterator
from typing import Any

from relax.data.rows import Rows

FILES = {"actor": "actor.jsonl", "reward": "reward.jsonl", "rl": "prompts.jsonl"}


def stage_rows(rows: Rows) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields (stage, row). The actor learns from a pair's chosen side, and RL gets each prompt once."""
    seen: set[int] = set()
    for row in rows:
        extras = row.extras or {}
        if rows.schema == "pairs":
            yield "reward", {"prompt": row.prompt, "chosen": row.label[0], "rejected": row.label[1]} | extras
        if rows.schema == "scores":
            yield "reward", {"prompt": row.prompt, "completion": row.label[0]} | row.metadata | extras
        else:
            yield "actor", {"prompt": row.prompt, "completion": row.label[0]} | extras
        if (key := hash(repr(row.prompt))) not in seen:
            seen.add(key)
            yield "rl", {"prompt": row.prompt} | extras
