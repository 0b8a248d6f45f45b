"""What every reader yields, and the limits that they share."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

Records: TypeAlias = Iterator[tuple[int, Any]]
"""A file's rows as they are stored, each with its line (its row, in a format without lines), counted from 1."""

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 200
"""That of pydantic's JSON parser, through which every row passes."""

TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """A fault in a data file. Whoever knows the file's name turns it into a UsageError."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def fold(column: object) -> str:
    """A column's name, without the differences that people do not mean: `Ground Truth ` is `ground_truth`."""
    return re.sub(r"[\s_-]+", "", str(column)).casefold()
