"""Normalises the notation of an answer to one LaTeX spelling, and separates its unit."""

import re
import unicodedata
from collections.abc import Iterator

_FUNCTIONS = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi"
_SHORT_WORDS = "[Ii][snt]|o[fnr]|[TtSs]o|[BbWwHh]e|by|[Aa][st]"
WORD = rf"(?<![\\a-zA-Z])(?!(?:{_FUNCTIONS})\b)(?:[a-zA-Z]{{3,}}|{_SHORT_WORDS})(?![a-zA-Z(])"
HEDGE = re.compile(
    r"n't\b|\b(?:not|never|cannot|n?either|n?or|maybe|perhaps|possibly|between|except|unless|at (?:least|most)|than)\b"
    r"|\d (?:to|through) \d",
    re.IGNORECASE,
)

_SYMBOLS = {
    **{"\u2212": "-", "\u2013": "-", "\u00d7": r"\cdot ", "\u00b7": r"\cdot ", "\u22c5": r"\cdot ", "\u00f7": "/"},
    **{"\u2264": r"\le ", "\u2265": r"\ge ", "\u2260": r"\ne ", "\u2248": r"\approx ", "\u00b1": r"\pm "},
    **{"\u03c0": r"\pi ", "\u221e": r"\infty ", "\u222a": r"\cup ", "\u2208": r"\in ", "\u2205": r"\emptyset "},
    **{"\u221a": r"\sqrt ", "\u00b0": r"^\circ ", "\u2044": "/", "\u3001": ","},
}
_SPELLINGS = (
    (r"\\\\(?=(?:d?frac|sqrt|pi|text|left|right)(?![a-z]))", r"\\"),  # JSON's escape, applied twice.
    (r"(?<!\\)\\[()\[\]]|\\?\$|[\u20ac\u00a3\u00a5]|^\*\*|\*\*(?![\d(-])|\\displaystyle|`", " "),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,)\s*(?=\d{3}(?!\d))", ""),
    (r"\\(?:left|right|[Bb]igg?[lr]?)(?![a-zA-Z])\.?|(?<!\\)\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\(le|ge|ne)q(?:slant)?(?![a-zA-Z])", r"\\\1 "),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\\lt(?![a-zA-Z])", "<"),
    (r"\\gt(?![a-zA-Z])", ">"),
    (r"\\varnothing|\\\{\s*\\\}", r"\\emptyset "),
    (r"\\(?:mid|[lr]?vert)(?![a-zA-Z])", "|"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\*\*", "^"),
    (r"\\times|\*", r"\\cdot "),
    (r"\\(?:textbf|mathbf|boldsymbol|textit|mathit|operatorname|underline|boxed)\s*\{([^{}]*)\}", r" \1 "),
    (r"\\(?:mbox|textrm|textnormal)\b", r"\\text"),
    (r"\\(?:text|mathrm)\s*\{\s*([ei]|[^{}a-zA-Z]*|[^{}]*\d[^{}]*|\(?[A-J]\)|and|or)\s*\}", r" \1 "),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree", r"\\text{ degrees }"),
    (r"\\?%|\\text\s*\{\s*percent\s*\}|\bpercent\b", r"\\%"),
    (r"(?<=\d)(?:\^\{?)?(?:\\text\s*\{\s*)?(?:st|nd|rd|th)\b\}{0,2}", ""),
    (r"\\mathbb\s*\{?R\}?|\ball real numbers\b", r"(-\\infty,\\infty)"),
    (r"(?<![\\a-zA-Z])(?:infinity|inf|oo)\b", r"\\infty "),
    (rf"(?<![\\a-zA-Z])({_FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?<![\d.^_/])(\d{1,3})((?: \d{3})+)(?![\d/])", lambda number: number[0].replace(" ", "")),
    (r"(?<![\d.^_/])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<![\w.])(\d+(?:\.\d*)?|\.\d+)[eE]([-+]?\d+)", lambda m: rf"{m[1].rstrip('.')}\cdot 10^{{{int(m[2])}}}"),
    (r"\s+", " "),
)

_UNITS = {
    alias: names.split()[0]
    for names in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre", "nm"),
        *("in inch inche", "ft foot feet", "yd yard", "mi mile", "mg milligram", "g gram", "kg kilogram"),
        *("oz ounce", "lb pound", "ml milliliter millilitre", "l liter litre", "gal gallon", "mph", "dollar", "cent"),
        *("s sec second", "min minute", "h hr hour", "day", "week", "month", "year", "degree deg", "radian rad"),
        *("j joule", "kj", "ev", "kev", "mev", "n newton", "w watt", "kw", "v volt", "k kelvin", "hz", "pa", "mol"),
        *("am", "pm", "north", "south", "east", "west"),
    )
    for alias in names.split()
}
_POWERS = {"square": "2", "squared": "2", "sq": "2", "cubic": "3", "cubed": "3"}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_TEXT = re.compile(r"\\(?:text|mathrm)\s*\{([^{}]*)\}")
_POWER = r"(?:\s*\^\s*(?:-?\d|\{\s*-?\d\s*\}))?"
_SHORT_UNITS = "[kcmn]m|ft|in|yd|mi|[km]g|oz|lb|m[lL]|hr|eV|kJ|kW|Hz|Pa|[AaPp]\\.?[Mm]\\.?"
_UNIT = rf"(?:\\(?:text|mathrm)\s*\{{[^{{}}]*\}}|{WORD}|(?<![\\a-zA-Z])(?:{_SHORT_UNITS})(?![a-zA-Z])){_POWER}"
_MORE_UNITS = rf"(?:\s*(?:/|\\cdot)?\s*(?:{_UNIT}|(?<![a-zA-Z])[mgshCF]\b{_POWER})){{0,8}}"
_UNIT_AT_THE_END = re.compile(rf"(?:(?<=[\s\d}})!%]){_UNIT}|(?<=\d )[mgsLJNWVK]\b{_POWER}){_MORE_UNITS}\s*$")


def normalised(text: str) -> str:
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>", text)  # So that 1½ does not become 11/2.
    text = re.sub("[\u00b2\u00b3\u00b9\u2070\u2074-\u207b]+", r"^{\g<0>}", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SYMBOLS))
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text.strip().rstrip(".,; ")


def without_text_commands(text: str) -> str:
    return _TEXT.sub(r" \1 ", text).strip()


def is_words(text: str) -> bool:
    """Detects words, which as products of letters would equal their anagrams. Short ones may really be products."""
    plain = without_text_commands(normalised(text))
    return bool(re.fullmatch(r"(?i:yes|no|odd)|[^\W\d_]{2}(?:[^\W\d_]|[ '-](?=[^\W\d_]{2})){2,}", plain))


def with_unit(text: str) -> tuple[str, frozenset[str]]:
    """The value, and the known units after it, with their power. Words that hedge stay in the value."""
    found = _UNIT_AT_THE_END.search(text)
    value = text[: found.start()].strip() if found else ""
    if not found or HEDGE.search(found[0]) or not re.search(r"[\d\\]", value) or value.endswith(tuple("+-/^_={(")):
        return text, frozenset()
    words = re.findall("[a-z]+", without_text_commands(found[0]).lower().replace(".", ""))
    if len(words) == 1 and words[0] not in _UNITS and (len(words[0]) == 1 or found[0].strip() in "abcd xyz"):
        return text, frozenset()  # A variable.
    if words and words[0] in _SCALES:
        value = rf"({value})\cdot 10^{{{_SCALES[words[0]]}}}"
    units = frozenset(filter(None, (_UNITS.get(word) or _UNITS.get(word.removesuffix("s")) for word in words)))
    powers = sorted([*re.findall(r"\^\s*\{?\s*(\d)", found[0]), *filter(None, map(_POWERS.get, words))])
    return value, frozenset(unit + "".join(powers) for unit in units)


_NESTING = re.compile(r"\\begin\{\w+\}|\\end\{\w+\}|\\[{}]|\\[a-zA-Z]+|\\.|[a-zA-Z]+|.")


def _pieces(text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Each command, word or character, with the depth of the brackets around it. An interval's need not match."""
    depth = 0
    for piece in _NESTING.finditer(text):
        depth -= piece[0] in (")", "]", "}", r"\}") or piece[0].startswith(r"\end{")
        yield depth, piece
        depth += piece[0] in ("(", "[", "{", r"\{") or piece[0].startswith(r"\begin{")


def split(text: str, separators: tuple[str, ...]) -> list[str]:
    """As `re.split` with a group, so that parts and separators alternate, but only outside brackets."""
    parts, start = [], 0
    for depth, piece in _pieces(text):
        if depth <= 0 and piece[0] in separators:
            parts += [text[start : piece.start()].strip(), piece[0]]
            start = piece.end()
    return [*parts, text[start:].strip()]


def unwrapped(text: str) -> tuple[str, str]:
    """The brackets around the whole text, if there are any, and what is inside."""
    outer = [piece for depth, piece in _pieces(text) if depth <= 0]
    if len(outer) == 2 and outer[0][0].endswith(("(", "[", "{", "matrix}")):
        return outer[0][0] + outer[1][0], text[outer[0].end() : outer[1].start()].strip()
    return "", text
