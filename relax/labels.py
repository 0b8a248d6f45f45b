"""A row's label, as the answers that it accepts."""

import math
import re
from decimal import Decimal
from typing import Any


def in_digits(value: Any) -> Any:
    """A number as text without an exponent, so that 1e-05 is "0.00001" and 7.0 is "7". Other values stay."""
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, float) and math.isfinite(value):
        return format(Decimal(repr(value + 0.0)), "f").removesuffix(".0")
    return value


def accepted_answers(label: Any) -> list[str]:
    """A label is one answer, or a list of answers of which any will do."""
    answers = label if isinstance(label, list) else [label]
    if not answers or any(answer is None or isinstance(answer, dict | list) for answer in answers):
        raise ValueError(f"this reward needs a label that is text, or a list of texts, not {label!r:.80}")
    return [tagged_answer(str(in_digits(answer))) for answer in answers]


def tagged_answer(text: str) -> str:
    """What the last <answer> tags hold, or without any, the whole text."""
    _, tag, inside = text.rpartition("<answer>")
    return inside.partition("</answer>")[0] if tag else text


def accepted_choices(label: Any) -> list[str]:
    """The letters of a multiple choice's label, such as `B`, `(b)` or `B. Paris`."""
    letters = []
    for answer in accepted_answers(label):
        if not (found := re.match(r"\(?([A-Za-z])(?:[).:](?:\s|$)|$)", answer.strip())):
            why = " A number might count from 0 or from 1, so it is not converted" * answer.strip().isdecimal()
            raise ValueError(f"the choice reward needs a label that is a letter, not {answer!r:.60}.{why}")
        letters.append(found[1].upper())
    return letters
