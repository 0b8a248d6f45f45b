"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import logging
from collections.abc import Iterator
from typing import Any, TextIO

from relax.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Reading, Records, fold, lines
from relax.errors import BadRow

logger = logging.getLogger(__name__)

DELIMITERS = ",\t;|"
HEADER_WITHIN = 50


def read_csv(text: TextIO, input_key: str, reading: Reading) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    above, delimiter, header_line = _find_header(text, input_key)
    # Spaces around the header's names show that the columns were padded.
    padded = delimiter + " " in header_line or " " + delimiter in header_line
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded, "strict": True}
    if delimiter == "\t" and '"' not in header_line and not _is_quoted(text, above, dialect, reading):
        dialect["quoting"] = csv.QUOTE_NONE  # Many programs write TSV with no quoting, so a quote is just a character.

    rows = _rows(text, above, dialect)
    _, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    # Spreadsheets hide leading and trailing spaces, so they are likely to be intended only in a prompt.
    trimmed = [padded or fold(name) != fold(input_key) for name in names]
    for number, cells in rows:
        if cells == header or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, cells[len(names) :])):
            raise BadRow(
                f"the row has {len(cells)} cells, but the header has {len(names)}. "
                f"A cell that holds {delimiter!r} needs double quotes around it",
                number,
            )
        record: dict[str, str] = {}
        for name, cell, trim in zip(names, cells, trimmed, strict=False):
            cell = cell.strip(" \xa0") if trim and "\n" not in cell else cell
            if name and record.setdefault(name, cell) != cell:
                raise BadRow(f"two columns are named {name!r}, and they differ", number)
        yield number, record


def _find_header(text: TextIO, input_key: str) -> tuple[int, str, str]:
    """The number of lines above the header, its delimiter, and the header itself."""
    wanted = {fold(input_key), fold(input_key.partition(".")[0])}
    best, found = (False, 0), (0, ",", "")
    for above, line in enumerate(itertools.islice(lines(text), HEADER_WITHIN)):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:65_536]], delimiter=delimiter, skipinitialspace=True), [])
            names = [fold(cell) for cell in cells if cell.strip()]
            # A title is narrower than the header. Without the prompt's column, the first row that has
            # columns is the best guess, and serves to list them in the message.
            rank = (not wanted.isdisjoint(names), min(len(names), 2))
            if rank > best:
                best, found = rank, (above, delimiter, line)
        if best == (True, 2):
            break
    return found


def _rows(text: TextIO, above: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    number, size = above + 1, 0

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        for line in itertools.islice(lines(text), above, None):
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise BadRow(f"{TOO_LARGE}. Is a quote left open?", number)
            yield line.removesuffix("\x1a")

    reader = csv.reader(bounded_lines(), **dialect)
    try:
        for cells in reader:
            yield number, cells
            number, size = above + reader.line_num + 1, 0
    except csv.Error:
        raise BadRow('a quoted cell is not closed properly. Inside one, write a quote as ""', number) from None


def _is_quoted(text: TextIO, above: int, dialect: dict[str, Any], reading: Reading) -> bool:
    """Whether a TSV uses quoting. Stray quotes that pair up are detected because they join complete rows."""
    try:
        rows = _rows(text, above, dialect)
        joined = next((n for n, cells in rows if any("\n" in cell for cell in cells)), None)
        for _ in rows:  # The rest must parse too.
            pass
    except BadRow:
        return False
    if joined is None or reading.version == 1:
        return True
    widths = {line.count("\t") for line in itertools.islice(lines(text), above, None) if line.strip()}
    if len(widths) == 1:
        logger.warning("Every line of the TSV is a whole row, so the quote on line %d is read as text.", joined)
    return len(widths) > 1
