"""Finds the answer in a response, however much text follows it, and scores it."""

import re
from collections.abc import Iterator
from typing import Any

from relax.chat.reasoning import final_answer, has_reasoned
from relax.labels import accepted_answers
from relax.rewards.maths.comparison import equal
from relax.rewards.maths.notation import HEDGE, WORD, is_words
from relax.rewards.text import answer_in, exact

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(?P<bare>[^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;*]|\\[()\[\] ,;]|\\q?quad|\\text\{|\}"
    r"|\b(?:and|or|maybe|perhaps|possibly)\b|\b[a-z](?:_\{?\d)?\s*=){0,40}"
)
_STATED = (
    r"[\s:*]{0,20}(\\\[(?s:.{1,2000}?)\\\]|\$\$(?s:.{1,2000}?)\$\$|.+)"  # A displayed formula, or the rest of the line.
)
_ANSWER_LINE = re.compile(r"\banswer[ *]{0,4}[:\uff1a]" + _STATED, re.IGNORECASE)
_ANSWER_PHRASE = re.compile(
    r"(?:\banswers?(?: is\b| are\b|[ *]{0,4}[:\uff1a])|####(?= *[-$]{0,2}[\d,./]+ *$))" + _STATED, re.I | re.M
)
_SENTENCE_END = re.compile(r"(?<!\b[A-J])(?<![ap]\.m)(?<!\\right)\.\**(?:\s|$)|(?<![\d\\])!\**(?:\s|$)|\u3002")
_EXPLANATION = re.compile(r",? \(?(?:because|since|as|which|where|i\.e|so)\b| \((?=[a-z]{2,} )", re.IGNORECASE)
_FORMULA = re.compile(
    r"\$\$.{1,2000}?\$\$|\\\[.{1,2000}?\\\]|\\\(.{1,2000}?\\\)|(?<!\\)\$(?![\d.,]+ [a-z]{2})[^$]+\$", re.S
)
_PROSE = re.compile(rf"(?:{WORD}|\b[aI](?= [a-z]{{2}})|[\u3400-\u9fff])")
_JOINS_NUMBERS = re.compile(r"and|or|percent|thousand|[mb]illion|trillion")


def math(response: str, label: Any) -> float:
    """1 if the last boxed answer, else the last stated one, else the last expression equals the label."""
    text, golds = answer_in(response), _golds(label)
    if boxed := _boxed(text):
        return float(_is_right(boxed, golds))
    if stated := _last_stated(_ANSWER_PHRASE, text, golds):
        return float(_says(stated, golds, first=True))
    if len(text) < 2000 and _is_right(text, golds):
        return 1.0
    sentences = (part for line in reversed(text.splitlines()) for part in reversed(_SENTENCE_END.split(line)))
    last = next((sentence for sentence in sentences if re.search(r"\d|\$.+\$|\\\(", sentence)), "")
    return float(_says(last[-2000:], golds, first=False))


def dapo(response: str, label: Any) -> dict[str, float]:
    """DAPO's rule: 1 if the last `Answer:` line is right, otherwise -1."""
    text, golds = answer_in(response), _golds(label)
    stated = _last_stated(_ANSWER_LINE, text, golds)
    if boxed := _boxed(stated or text):
        correct = _is_right(boxed, golds)
    else:
        correct = _says(stated or text * ("<answer>" in final_answer(response)), golds, first=True)
    return {"score": 1.0 if correct else -1.0, "acc": float(correct)}


def deepscaler(response: str, label: Any) -> float:
    """DeepScaleR's rule: 1 only for a right boxed answer after the thinking has ended."""
    golds, text = _golds(label), final_answer(response)
    if not has_reasoned(response):
        text = text.partition("###Response")[2]
    return float(_is_right(_boxed(text), golds))


def openr1mm(response: str, label: Any) -> float:
    """For Open R1 Multimodal's labels, which may be mathematics, a letter or words."""
    return exact(response, label) or math(response, label)


def _boxes(text: str) -> Iterator[tuple[int, str, int]]:
    """From the last to the first: where each closed box starts, its content, and where it ends."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        if box["bare"]:
            yield box.start(), box["bare"], box.end()
        depth = 1
        for brace in () if box["bare"] else _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                yield box.start(), text[box.end() : brace.start()].strip(), brace.end()
                break
        end = box.start()


def _boxed(text: str) -> str:
    """The content of the last box. Boxes that stand side by side are one answer, so hedging among them never pays."""
    contents: list[str] = []
    following = 0
    for start, content, end in _boxes(text):
        if contents and not _BETWEEN_BOXES.fullmatch(text, end, following):
            break
        contents.append(content)
        following = start
    return ", ".join(filter(None, dict.fromkeys(reversed(contents))))


def _last_stated(pattern: re.Pattern[str], text: str, golds: list[str]) -> str:
    """The last answer that `pattern` introduces. "The answer is correct" is none, unless the label is words too."""
    stated = [_SENTENCE_END.split(answer, maxsplit=1)[0].strip(" *") for answer in pattern.findall(text)]
    if not any(map(is_words, golds)):
        stated = [answer for answer in stated if re.search(r"[\d\\$]|\b[A-J]\b", answer) or not re.search(WORD, answer)]
    return stated[-1][:2000] if stated else ""


def _golds(label: Any) -> list[str]:
    """A label may be a worked solution, which ends in a box or, in GSM8K, after ####."""
    return [_boxed(gold) or gold.rpartition("####")[2].strip() for gold in accepted_answers(label)]


def _is_right(answer: str, golds: list[str]) -> bool:
    return any(equal(answer, gold) for gold in golds)


def _says(sentence: str, golds: list[str], first: bool) -> bool:
    """Whether a sentence is the label, or gives it as its first or its last expression, without hedging."""
    if _is_right(sentence, golds):
        return True
    sentence = _EXPLANATION.split(sentence)[0] if first else sentence
    if _is_right(sentence, golds):
        return True
    formulas = [match.span() for match in _FORMULA.finditer(sentence)]
    words = [w for w in _PROSE.finditer(sentence) if not any(start <= w.start() < end for start, end in formulas)]
    if HEDGE.search(_FORMULA.sub("0", sentence)) or sentence.rstrip().endswith("?"):
        return False
    edges = [0, *(edge for word in words if not _JOINS_NUMBERS.fullmatch(word[0]) for edge in word.span()), None]
    pieces = (
        sentence[start:end].strip(" ,:;*\uff0c\uff1a") for start, end in zip(edges[::2], edges[1::2], strict=True)
    )
    expressions = [piece for piece in pieces if re.search(r"[\d\\$]", piece)]
    if not words or not expressions:
        return False
    expression = re.sub(r"^and\b|\band$|^\.\s", "", expressions[0 if first else -1])
    return _is_right(expression, golds)
