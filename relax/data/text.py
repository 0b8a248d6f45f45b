"""Opens a text file in whatever encoding it was saved."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from typing import IO, TextIO

from relax.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow

logger = logging.getLogger(__name__)

CHUNK = 2**20
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Western text has accents here and there. Runs of high bytes are another script, and UTF-8's sequences a damaged file.
NOT_WESTERN = re.compile(rb"[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2-\xc5][\x80-\xbf]|[\xe2-\xe8][\x80-\xbf]{2}")


def open_text(file: IO[bytes], name: str) -> TextIO:
    """The text of a seekable file, with every kind of line ending as a line feed."""
    encoding = _declared_encoding(file.read(4096))
    line = _first_undecodable_line(file, encoding or "utf-8")
    if line is not None:
        if encoding or not _is_western(file):
            expected = (encoding or "utf-8").removesuffix("-sig").upper()
            raise BadRow(f"the text is not valid {expected}. Save the file as UTF-8", line)
        logger.warning("%s is not UTF-8 (see line %d), so it is read as Windows-1252.", name, line)
        encoding = "cp1252"
    file.seek(0)
    return io.TextIOWrapper(file, encoding or "utf-8")


def lines(text: TextIO) -> Iterator[str]:
    """The lines from the start of the file, never holding more than a row's limit."""
    text.seek(0)
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE, number)
        yield line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte-order marks.


def _declared_encoding(head: bytes) -> str | None:
    for mark, encoding in MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero beside each ASCII character.
    even, odd = head[0:32:2].count(0), head[1:32:2].count(0)
    if max(even, odd) > 4 and min(even, odd) <= 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    if head.count(0) > 4:
        raise BadRow("this is not a text or Parquet file. Use JSONL, JSON, Parquet, CSV or TSV")
    return None


def _first_undecodable_line(file: IO[bytes], encoding: str) -> int | None:
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        while chunk := file.read(CHUNK):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _is_western(file: IO[bytes]) -> bool:
    file.seek(0)
    return not any(NOT_WESTERN.search(chunk) for chunk in iter(lambda: file.read(CHUNK), b""))
