"""Rewards for mathematical answers. They search the whole response, however much text follows the answer."""

import functools
import logging
import re
from typing import Any

import math_verify

from relax.rewards.text import accepted_answers, after_thinking

# math-verify's own time limit is off here. It turns a slow check into a wrong answer, and works only on the main
# thread. The grader's limit applies instead, so the library's warning about that is noise.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_STATED = (
    r"[\s:*]{0,20}(\\\[(?s:.{1,2000}?)\\\]|\$\$(?s:.{1,2000}?)\$\$|.+)"  # A displayed formula, or the rest of the line.
)
_ANSWER_LINE = re.compile(r"\banswer[ *]{0,4}:" + _STATED, re.IGNORECASE)
_ANSWER_PHRASE = re.compile(r"(?:\banswer(?: is\b|[ *]{0,4}:)|####(?= *[-$]?[\d,./]+ *$))" + _STATED, re.I | re.M)
_IN_WORDS = re.compile(r"(?:\\text(?:bf)?\{)?([a-zA-Z ]{4,}|yes|no|odd)\}?", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!]\**(?:\s|$)")
_PROSE = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{3,}(?![a-zA-Z(])")


def math(response: str, label: Any) -> float:
    """1 if the last boxed answer, else the last stated one, else the last expression equals the label."""
    text = after_thinking(response)
    answer = _last_boxed(text) or _last_stated(_ANSWER_PHRASE, text, label)
    if answer:
        return float(_equal(answer, label))
    if len(text) < 200 and not _PROSE.search(text) and _equal(text, label):  # A bare answer, such as 1+x.
        return 1.0
    parsed = _parse(text)
    return float(any(_verify(parsed, gold) for gold in _golds(label)))


def dapo(response: str, label: Any) -> dict[str, float]:
    """DAPO's rule: 1 if the last `Answer:` line is right, otherwise -1."""
    text = after_thinking(response)
    answer = _last_stated(_ANSWER_LINE, text, label) or _last_boxed(text)
    correct = bool(answer) and _equal(_last_boxed(answer) or answer, label)
    return {"score": 1.0 if correct else -1.0, "acc": float(correct)}


def deepscaler(response: str, label: Any) -> float:
    """DeepScaleR's rule: 1 only for a right boxed answer after the thinking has ended."""
    for marker in ("</think>", "###Response"):
        if marker in response:
            answer = _last_boxed(response.rpartition(marker)[2])
            return float(bool(answer) and _equal(answer, label))
    return 0.0


def _last_boxed(text: str) -> str:
    """The content of the last box that is closed; empty without one."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return text[box.end() : brace.start()].strip()
        end = box.start()
    return ""


def _last_stated(pattern: re.Pattern[str], text: str, label: Any) -> str:
    """The last answer that `pattern` introduces. "The answer is correct" is none, unless the label is words too."""
    stated = [_SENTENCE_END.split(answer, maxsplit=1)[0].strip(" *") for answer in pattern.findall(text)]
    if not any(_IN_WORDS.fullmatch(gold) for gold in _golds(label)):
        stated = [answer for answer in stated if re.search(r"[\d\\$]", answer) or not _PROSE.search(answer)]
    return stated[-1] if stated else ""


def _golds(label: Any) -> list[str]:
    """A label may be a worked solution, which ends in a box or, in GSM8K, after ####."""
    return [_last_boxed(gold) or gold.rpartition("####")[2].strip() for gold in accepted_answers(label)]


def _equal(answer: str, label: Any) -> bool:
    return any(_same(answer.strip(), gold) for gold in _golds(label))


def _same(answer: str, gold: str) -> bool:
    # As mathematics a word is a product of letters, equal to any of its anagrams.
    if (said := _IN_WORDS.fullmatch(answer)) and (wanted := _IN_WORDS.fullmatch(gold)):
        return said[1].lower().split() == wanted[1].lower().split()
    return "".join(answer.split()) == "".join(gold.split()) or _verify(_parse_answer(answer), gold)


def _verify(parsed: list[Any], gold: str) -> bool:
    return bool(math_verify.verify(_parse_answer(gold), parsed, timeout_seconds=None))


@functools.lru_cache(maxsize=1024)
def _parse_answer(answer: str) -> list[Any]:
    """Bare LaTeX needs a box to be read as such. In "72 clips" the words would then be read as a product."""
    delimited = re.search(r"(?<!\\)\$.+\$|\\\(|\\\[", answer)
    with_words = _PROSE.search(answer) and re.search(r"\d", answer) and "\\" not in answer
    return _parse(answer if delimited or with_words else rf"\boxed{{{answer}}}")


def _parse(text: str) -> list[Any]:
    return list(math_verify.parse(text, parsing_timeout=None))
