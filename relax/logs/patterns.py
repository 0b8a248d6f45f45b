"""Pattern matching with RE2, whose time is linear in the text however many patterns there are."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import re2

Key = TypeVar("Key")


def split_patterns(text: str) -> list[str]:
    """Splits a text that has one pattern per line."""
    return [line.strip() for line in text.splitlines() if line.strip()]


def _options() -> re2.Options:
    options = re2.Options()
    options.case_sensitive = False
    options.never_capture = True
    options.encoding = re2.Options.Encoding.LATIN1  # Logs are bytes, and not always valid UTF-8.
    options.max_mem = 64 << 20
    options.log_errors = False
    return options


class AnyOf:
    """Matches any of several patterns, case-insensitively. `^` and `$` match at the ends of each line."""

    def __init__(self, *texts: str) -> None:
        self.patterns = [pattern for text in texts for pattern in split_patterns(text)]
        self._search = re2.compile(_joined(self.patterns), _options()).search

    def __call__(self, text: str) -> bool:
        return self._search(text.encode(errors="replace")) is not None

    def find(self, data: bytes, start: int = 0, end: int | None = None) -> int:
        """Where the first match begins, or -1."""
        match = self._search(data, start, end)
        return -1 if match is None else int(match.start())


class FirstOf(Generic[Key]):
    """Finds the first of several entries that has a matching pattern, in one pass over the text."""

    def __init__(self, entries: Iterable[tuple[Key, str]]) -> None:
        self._keys: list[Key] = []
        self._set = re2.Set.SearchSet(_options())
        for key, text in entries:
            if patterns := split_patterns(text):
                self._set.Add(_joined(patterns))
                self._keys.append(key)
        self._set.Compile()

    def __call__(self, text: str) -> Key | None:
        matched = self._set.Match(text.encode(errors="replace"))
        return self._keys[min(matched)] if matched else None


def _joined(patterns: list[str]) -> bytes:
    return ("(?m)" + "|".join(f"(?:{pattern})" for pattern in patterns)).encode()
