"""Rewards that compare a response's text with the label. They take linear time, whatever the response."""

import re
import unicodedata
from collections import Counter
from typing import Any

from relax.chat.reasoning import final_answer
from relax.labels import accepted_answers, tagged_answer

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so each character counts as a word.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # Accents and Indic vowel signs, which \w leaves out.
_LETTERS = rf"[^\W_{_UNSPACED}]"
# Nothing follows the repeats, so they never backtrack. Python 3.11.2, which Debian ships, gets possessive ones wrong.
_WORD = re.compile(
    rf"(?:-(?<!\w-)(?=\d))?{_LETTERS}+(?:[{_MARKS}]{_LETTERS}*|[.,](?<=\d.)\d{_LETTERS}*)*|[{_UNSPACED}]"
)
_WRAPPING = " \"'`*\u2018\u2019\u201c\u201d"


def answer_in(response: str) -> str:
    """What follows the reasoning, or the part of that in <answer> tags."""
    return tagged_answer(final_answer(response))


def exact(response: str, label: Any) -> float:
    answers = [_plain(answer) for answer in accepted_answers(label)]
    said, most = answer_in(response), max(map(len, answers)) + 8
    # Counting words first avoids normalising a long response.
    return float(len(said.split(maxsplit=most)) <= most and _plain(said) in answers)


def f1(response: str, label: Any) -> float:
    said = _words(answer_in(response))
    scores = [exact(response, label)]  # For a label without words, such as "+".
    for wanted in map(_words, accepted_answers(label)):
        if shared := (wanted & said).total():
            scores.append(2 * shared / (said.total() + wanted.total()))
    return max(scores)


def _chunks(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).casefold().split()


def _plain(text: str) -> str:
    folded = " ".join(_chunks(text))
    return folded.lstrip(_WRAPPING).rstrip(_WRAPPING + ".!\u3002") or folded


def _words(text: str) -> Counter[str]:
    words: Counter[str] = Counter()
    for chunk, count in Counter(_chunks(text)).items():  # The pattern is slow, and a long text repeats itself.
        for word in [chunk] if chunk.isascii() and chunk.isalnum() else _WORD.findall(chunk):
            words[word] += count
    return words
