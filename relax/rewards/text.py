"""Rewards that compare a response's text with the label. They take linear time, whatever the response."""

import re
import unicodedata
from collections import Counter
from typing import Any

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so each character counts as a word.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # Accents and Indic vowel signs, which \w leaves out.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?<!\w)-(?=\d))?(?:(?![{_UNSPACED}_])[\w{_MARKS}]|(?<=\d)[.,](?=\d))+")
_WRAPPING = " \"'`*\u2018\u2019\u201c\u201d"


def accepted_answers(label: Any) -> list[str]:
    """A label is one answer, or a list of answers of which any will do."""
    answers = label if isinstance(label, list) else [label]
    if not answers or any(answer is None or isinstance(answer, dict | list) for answer in answers):
        raise ValueError(f"this reward needs a label that is text, or a list of texts, not {label!r:.80}")
    return [str(answer) for answer in answers]


def after_thinking(response: str) -> str:
    return response.rpartition("</think>")[2]


def exact(response: str, label: Any) -> float:
    return float(_plain(after_thinking(response)) in map(_plain, accepted_answers(label)))


def f1(response: str, label: Any) -> float:
    said = _words(after_thinking(response))
    scores = [exact(response, label)]  # For a label without words, such as "+".
    for wanted in map(_words, accepted_answers(label)):
        if shared := (said & wanted).total():
            scores.append(2 * shared / (said.total() + wanted.total()))
    return max(scores)


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _plain(text: str) -> str:
    folded = _folded(text)
    return folded.lstrip(_WRAPPING).rstrip(_WRAPPING + ".!\u3002") or folded


def _words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(_folded(text)))
