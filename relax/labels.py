"""A row's label, as the answers that it accepts."""

import math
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
    return [str(in_digits(answer)) for answer in answers]
