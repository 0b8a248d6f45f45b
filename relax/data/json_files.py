"""Reads JSON Lines and JSON arrays, a row at a time."""

import json
import re
from typing import Any, TextIO

from pydantic_core import from_json

from relax.data.records import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Records, lines
from relax.errors import BadRow

CHUNK = 2**20
SPACE = re.compile(r"[\s\ufeff\x1a]*")


def read_json(text: TextIO) -> Records:
    """The content decides between the two, since each is often saved under the other's suffix."""
    start = text.read(4096).lstrip("\ufeff").lstrip()
    text.seek(0)
    if start.startswith("["):
        return _Scanner(text).array()
    if re.match(r"\{\s*\n", start):
        return _Scanner(text).objects()
    return _read_lines(text)


def _read_lines(text: TextIO) -> Records:
    for number, line in enumerate(lines(text), 1):
        try:
            record = from_json(line)
        except ValueError:
            # The standard parser is slower, but takes a raw tab in a string and explains itself better.
            if SPACE.fullmatch(line):
                continue
            try:
                record = json.loads(line.strip().removesuffix(","), strict=False)
            except (ValueError, RecursionError) as error:
                raise _explain(error, number) from None
        yield number, record


def _explain(error: Exception, line: int) -> BadRow:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return BadRow(f"not valid JSON: {error.msg.removesuffix(' at')} near {near!r}", line)
    return BadRow(TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits", line)


class _Scanner:
    """Takes JSON values from a file through a window, so that an array need not fit in memory."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._window = ""
        self._at = 0
        self._line = 1

    def objects(self) -> Records:
        """Indented objects, one after another, as jq prints them."""
        while self._peek():
            yield self._line, self._value()

    def array(self) -> Records:
        self._peek()
        self._at += 1
        while (ahead := self._peek()) != "]":
            if not ahead:
                raise BadRow("the file ends before the array's closing ]", self._line)
            yield self._line, self._value()
            if (ahead := self._peek()) == ",":
                self._at += 1
            elif ahead not in ("]", ""):
                raise BadRow("not valid JSON: a comma is missing before this row", self._line)
        self._at += 1
        if self._peek():
            raise BadRow("text follows the array. A file is one array of objects, or one object a line", self._line)

    def _advance(self, end: int) -> None:
        self._line += self._window.count("\n", self._at, end)
        self._at = end

    def _extend(self) -> bool:
        more = self._text.read(max(CHUNK, len(self._window) - self._at))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """Skips to the next character that is not a space, and returns it; nothing at the end."""
        while True:
            space = SPACE.match(self._window, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if cut_off and len(self._window) - self._at > MAX_ROW_CHARACTERS:
                    raise BadRow(TOO_LARGE, self._line) from None
                if not (cut_off and self._extend()):
                    raise _explain(error, self._line + self._window.count("\n", self._at, error.pos)) from None
            except (ValueError, RecursionError) as error:
                raise _explain(error, self._line) from None
            else:
                if end - self._at > MAX_ROW_CHARACTERS:
                    raise BadRow(TOO_LARGE, self._line)
                self._advance(end)
                return value
