"""Parses the verdict in a judge's reply. An ambiguous reply gives none, since a guess would be trained on."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from relax.chat.reasoning import final_answer

# If the verdicts' total probability is below this, the judge meant something else, and their odds are noise.
LEAST_MASS = 0.02
_SYNONYMS = {
    **dict.fromkeys(("correct", "true", "1", "equivalent"), "yes"),
    **dict.fromkeys(("incorrect", "false", "0", "wrong", "not correct", "not equivalent"), "no"),
    **dict.fromkeys(("equal", "draw"), "tie"),
}
_WRAPPING = r"""[\s*_`"'\[({]{0,12}"""
_WORD = (
    r"(?:response[ _])?(not correct|not equivalent|[a-z]{1,12}|-?\d{1,6}(?:\.\d{1,6})?)(?:\s?(?:/|out of)\s?(\d{1,4}))?"
)
_VERDICT_LABEL = r"\b(?:verdict|judge?ment|winner)"
_SCORE_LABEL = r"\b(?:score|rating|grade)"
_COLON = r"""[*_"']{0,3}\s?[:=]"""
_COLON_OR_IS = rf"(?:{_COLON}|\sis\b:?)"


def _marked(*openers: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(openers)}){_WRAPPING}(?:\\boxed\{{)?(?:\\text\{{)?{_WORD}(?=(.{{0,5}}))")


_VERDICT = _marked(_VERDICT_LABEL + _COLON_OR_IS, "<verdict>")
_SCORE = _marked(_SCORE_LABEL + _COLON_OR_IS, r"\[\[(?=[^\[\],]{1,12}\]\])")
# "The correct answer is 1" and "the answer is B" speak of the task, and are no verdict.
_AS_AN_ANSWER = _marked(rf"(?:(?<![^\n])\W{{0,4}}|\bmy |\")(?:final )?answer{_COLON_OR_IS}", r"(?=\\boxed\{)")
_OPENING = re.compile(rf"{_WRAPPING}{_WORD}[*_`\"'\])}}]{{0,4}}(?:[.,:;!](?:\s|$)|\s-\s|\s{{0,8}}$)")


@dataclass(frozen=True)
class Reply:
    text: str = ""
    truncated: bool = False
    log_probs: dict[str, float] = field(default_factory=dict)
    """The log-prob of each requested verdict as the reply's first token."""
    failure: str | None = None
    """Why the call gave nothing."""


def _verdict_value(word: str, scale: str | None, verdicts: Mapping[str, float]) -> float | None:
    known = {name.lower(): value for name, value in verdicts.items()}
    if scale not in (None, "", "5"):
        return None
    if "5" in known and re.fullmatch(r"[0-4]\.\d+|5\.0+", word):
        return float(word) / 5
    return known.get(word, known.get(_SYNONYMS.get(word, "")))


def from_text(reply: Reply, verdicts: Mapping[str, float]) -> float | None:
    """The last explicit verdict; else one that is the last line or opens the reply; else one given as an answer."""
    if reply.truncated:
        return None
    # Ignores text that the judge quotes from a response.
    answer = re.sub(r"<(response(?:_[ab])?)>[^<]*</\1>", "", final_answer(reply.text).strip().lower())
    for pattern in (_VERDICT, _SCORE):
        if (value := _last_value(pattern.findall(answer), verdicts)) is not None:
            return value
    if re.search(_VERDICT_LABEL + _COLON, answer):  # Its verdict is none of those offered.
        return None
    lines = answer.splitlines() or [""]
    matches = filter(None, (_OPENING.fullmatch(lines[-1].strip()), _OPENING.match(lines[0])))
    # A number or a letter alone may be the task's answer, which the judge repeats. So words come first.
    found = [
        _verdict_value(match[1], match[2], verdicts) for match in sorted(matches, key=lambda match: match[1].isdigit())
    ]
    if (value := next((value for value in found if value is not None), None)) is not None:
        return value
    return _last_value(_AS_AN_ANSWER.findall(answer), verdicts, numbers="5" in verdicts)


def _last_value(
    marked: list[tuple[str, str, str]], verdicts: Mapping[str, float], numbers: bool = True
) -> float | None:
    for word, scale, after in reversed(marked):
        # "Verdict: Yes or No" repeats the question, and in "the verdict is a hard one" no letter is chosen.
        undecided = re.match(r"\s?(or\b|/|,\s?b\b|-\s?\d|to \d)", after) or (
            word == "a" and re.match(r" (?!is\b)\w", after)
        )
        if (
            not undecided
            and (numbers or not word.isdigit())
            and (value := _verdict_value(word, scale, verdicts)) is not None
        ):
            return value
    return None


def from_log_probs(reply: Reply, verdicts: Mapping[str, float]) -> float | None:
    """sum(p * value) / sum(p) over the verdicts: the expected value, given that the judge gives a verdict."""
    chances = {name: math.exp(value) for name, value in reply.log_probs.items() if name in verdicts}
    mass = sum(chances.values())
    return sum(chance * verdicts[name] for name, chance in chances.items()) / mass if mass >= LEAST_MASS else None
