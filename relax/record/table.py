"""Merges each step's journal lines into one row, and converts rows to arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relax.record.layout import REWIND, Row

Column: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class Arrays:
    columns: dict[str, Column]
    vectors: dict[str, Column]


def is_step(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**53


def rewind_of(row: Row) -> int | None:
    """The step that this line rewinds to, if it is such a line."""
    return row[REWIND] if len(row) == 1 and is_step(row.get(REWIND)) else None


def join(lines: Iterable[Row]) -> list[Row]:
    """One row per step, in order, without the steps that a rewind invalidated."""
    rows: dict[int, Row] = {}
    for line in lines:
        if (rewind := rewind_of(line)) is not None:
            rows = {step: row for step, row in rows.items() if step <= rewind}
        elif line["step"] in rows:
            rows[line["step"]].update((name, value) for name, value in line.items() if value is not None)
        else:
            rows[line["step"]] = line
    return [rows[step] for step in sorted(rows)]


def table_of(rows: list[Row]) -> pa.Table:
    """The numbers, and the lists of numbers, in `rows`."""
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = pa.array(values)
        except (pa.ArrowException, OverflowError):  # Mixed types: keep the numbers.
            columns[name] = pa.array([float(value) if _fits_float(value) else None for value in values], pa.float64())
    return pa.table(columns or {"step": pa.array([], pa.int64())})


def _fits_float(value: object) -> TypeGuard[float]:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024)


def arrays_of(table: pa.Table) -> Arrays:
    """A vectorized `join`. `table` has one row for each line of the journal."""
    steps = _floats(table["step"])
    shown = ~np.isnan(steps)
    if REWIND in table.column_names and _is_numeric(table[REWIND].type):
        limits = np.where(shown, np.inf, _floats(table[REWIND]))
        shown &= steps <= np.minimum.accumulate(limits[::-1])[::-1]
    numbers = np.unique(steps[shown])
    place = np.searchsorted(numbers, steps)
    columns: dict[str, Column] = {}
    vectors: dict[str, Column] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if _is_numeric(column.type):
            values = _floats(column)
        elif pa.types.is_list(column.type) and _is_numeric(column.type.value_type):
            values = _padded(column)
        else:
            continue
        given = np.flatnonzero(shown & column.is_valid().to_numpy())
        if name != REWIND and len(given):
            joined = np.full((len(numbers), *values.shape[1:]), np.nan)
            joined[place[given]] = values[given]  # Of a step's lines, the last wins.
            (columns if joined.ndim == 1 else vectors)[name] = joined
    return Arrays(columns | {"step": numbers}, vectors)


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def _floats(column: pa.ChunkedArray) -> Column:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(), dtype=np.float64)


def _padded(column: pa.ChunkedArray) -> Column:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    values = np.full((len(lengths), lengths.max(initial=0)), np.nan)
    values[np.arange(values.shape[1]) < lengths[:, None]] = _floats(pc.list_flatten(column))
    return values
