"""Reads the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from relax.errors import UsageError


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{file} must hold a JSON object.")
    return value


def weight_map(index: Path) -> dict[str, str]:
    """The shard of each tensor."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise UsageError(f"{index} has no weight_map from tensors to files.")
    return places
