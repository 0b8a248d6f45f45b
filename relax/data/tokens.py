"""Tokenizes the continuation of a text without tokenizing the whole text again."""

import bisect
from typing import Any

from relax.chat.prompts import common_length

CONTEXT = 64
"""Text more than this many characters, or tokens, before a position is assumed not to affect the tokens after it."""


def ids_after(tokenizer: Any, before: str, text: str) -> list[int]:
    """Tokenizes `text` after `before`. Without context, SentencePiece would add a space, as at a document's start."""
    for context in (before[-CONTEXT:], tokenizer.eos_token or "") if before else ():
        start = tokenizer.encode(context, add_special_tokens=False)
        ids: list[int] = tokenizer.encode(context + text, add_special_tokens=False, verbose=False)
        if ids[: len(start)] == start:
            return ids[len(start) :]
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


class Retokenizer:
    """Tokenizes a series of texts incrementally, when each shares a long prefix with the one before."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._text = tokenizer, ""
        self._ids: list[int] = []
        self._starts: list[int] = []

    def encode(self, text: str) -> list[int]:
        if not self._text or not self._tokenizer.is_fast:
            self._text = text
            return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        # Keep the tokens up to a seam well before the change, and tokenize again from well before that seam.
        seam = bisect.bisect_left(self._starts, common_length(self._text, text)) - CONTEXT
        if seam <= CONTEXT or not self._splice(text, seam):
            self._ids, self._starts = self._tokens(text, 0)
        self._text = text
        return list(self._ids)

    def _tokens(self, text: str, start: int) -> tuple[list[int], list[int]]:
        encoded = self._tokenizer(text[start:], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], [start + offset for offset, _ in encoded["offset_mapping"]]

    def _splice(self, text: str, seam: int) -> bool:
        """Returns False if the old and new tokenizations disagree at the seam."""
        ids, starts = self._tokens(text, self._starts[seam - CONTEXT])
        old, new = (bisect.bisect_left(each, self._starts[seam]) for each in (self._starts, starts))
        if ids[new : new + 8] != self._ids[old : old + 8] or starts[new : new + 8] != self._starts[old : old + 8]:
            return False
        self._ids[old:], self._starts[old:] = ids[new:], starts[new:]
        return True
