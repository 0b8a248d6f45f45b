"""Compares two expressions by their values: exactly where they are rational, and at fixed points where they have
variables. Nothing is simplified symbolically, which can take any time."""

import functools
import re
import zlib
from collections.abc import Iterator
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from sympy.core.function import AppliedUndef

from relax.rewards.maths.notation import WORD

LARGEST_BITS, LARGEST_ARGUMENT = 200_000, 10_000
"""A number beyond these, such as a tower of powers, equals only its own spelling."""
DIGITS = 60
POINTS = 6

_OPERATIONS = (sympy.Add, sympy.Mul, sympy.Pow, sympy.Function, sympy.Max, sympy.Min, sympy.UnevaluatedExpr)
_SLOW_GROWING = (sympy.log, sympy.Abs, sympy.floor, sympy.ceiling, sympy.Mod)
_AS_WRITTEN = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
_DECIMAL = re.compile(r"[-+]?(\d*)\.(\d+)")
# The parser has other meanings for these letters, and takes few subscripts.
_NAME = re.compile(
    r"\\(?:text|mathrm)\s*\{([^{}]*)\}"
    r"|(?!\\(?:log|sum|prod|int|lim))(\\[a-zA-Z]+|[a-zA-Z])\s*_\s*(\w|\{[^{}]*\})|(\\[gG]amma|[EITd])|\\[a-zA-Z]+"
)


def _symbol(match: re.Match[str]) -> str:
    name = re.sub(r"[\s\\{}]", "", "_".join(filter(None, match.groups())))
    return rf"\text{{v{name.encode().hex()}}}" if name and (len(name) > 1 or name in "EITd") else name or match[0]


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match[1] or "0", match[2], match[3] or match[4]
    return rf"(\frac{{{int(whole + fixed + period) - int(whole + fixed)}}}{{{'9' * len(period)}{'0' * len(fixed)}}})"


def _for_the_parser(text: str) -> str:
    text = re.sub(r"\\sqrt\s*(?:\(([^()]*)\)|(\d+|\\pi|[a-zA-Z]))", lambda m: rf"\sqrt{{{m[1] or m[2]}}}", text)
    text = re.sub(r"\\frac\s*(\d|\\pi|[a-z]|\{[^{}]*\})\s*(\d|\\pi|[a-z]|(?=\{))", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\{(\{[^{}]*\})\}", r"\1", text.replace("{}{", "{"))
    text = re.sub(r"\^\s*(-\d+|\([^()]*\))", r"^{\1}", text)
    text = re.sub(r"(?<![\d.^_])(\d+)\s*(\\frac\s*\{\s*\d+\s*\}\s*\{\s*\d+\s*\})", r"(\1+\2)", text)
    text = re.sub(r"(\d*)\.(\d*)\\(?:overline|bar)\s*(?:\{(\d+)\}|(\d))", _repeating, text)
    text = re.sub(r"(\d*)\.(\d+)", lambda m: rf"(\frac{{{int(m[1] + m[2])}}}{{1{'0' * len(m[2])}}})", text)
    text = re.sub(r"(?<![\d^_])(\d+|\))\s*(?=\(|\\frac)", r"\1\\cdot ", text)
    return _NAME.sub(_symbol, text)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Any:
    """The unevaluated expression, or None if there is none, as for a word or for two numbers side by side."""
    if (
        not text
        or re.search(r"\d [\d.]|[,=<>]", re.sub(r"[\^_]\d ", "", text))
        or re.search(rf"(?=\w{{4}}){WORD}", text)
    ):
        return None
    try:
        with sympy.evaluate(False):
            expression = latex2sympy(_for_the_parser(text), normalization_config=None, conversion_config=_AS_WRITTEN)
    except Exception:  # The parser raises no more specific exception.
        return None
    return expression if isinstance(expression, sympy.Expr) else None


def variables(text: str) -> set[Any]:
    return set() if (expression := parse(text)) is None else {s for s in expression.free_symbols if s.name != "i"}


def is_number(text: str) -> bool:
    return parse(text) is not None and not variables(text)


def _at(name: str, point: int) -> Any:
    """A variable's value. The first points are positive, and the others have either sign."""
    seed = zlib.crc32(f"{point} {name} {point}".encode() * 3) * 2654435761 >> 7
    size = sympy.Rational(101 + seed % 887, (1009, 211, 53)[point % 3])
    return -size if point >= POINTS // 2 and (point == POINTS - 1 or seed >> 12 & 1) else size


def _evaluated(node: Any, point: int) -> Any:
    """Raises OverflowError for what could take any time: a huge number, a sum or an integral."""
    if node.is_Symbol:
        return sympy.I if node.name == "i" else _at(node.name, point)
    if not node.args:
        return node
    if not isinstance(node, _OPERATIONS):
        raise OverflowError
    arguments = [_evaluated(argument, point) for argument in node.args]
    if isinstance(node, sympy.UnevaluatedExpr):
        return arguments[0]
    if isinstance(node, AppliedUndef):  # As in n(n + 1).
        return sympy.Mul(_at(node.func.__name__, point), *arguments)
    if node.is_Pow:
        return _power(*arguments)
    grows = isinstance(node, sympy.Function) and not isinstance(node, _SLOW_GROWING)
    if grows and any(each.is_finite and abs(each.evalf()) > LARGEST_ARGUMENT for each in arguments):
        raise OverflowError
    return node.func(*arguments)


def _power(base: Any, exponent: Any) -> Any:
    bits = max(abs(base.p), base.q).bit_length() if base.is_Rational else 8 + abs(sympy.log(abs(base.evalf())))
    if base not in (0, 1, -1) and exponent.is_finite and bits * abs(exponent.evalf()) > LARGEST_BITS:
        raise OverflowError
    if exponent.is_Integer:
        return base**exponent
    # An exact root would have SymPy factorise the base. An odd root of a negative number is real.
    odd = base.is_negative and exponent.is_Rational and exponent.q % 2
    root = sympy.Pow((-base if odd else base).evalf(2 * DIGITS), exponent)
    return root * (-1) ** exponent.p if odd else root


def _values(*texts: str) -> Iterator[list[Any]]:
    """Yields the expressions' values at each point where all are defined, or nothing if one cannot be parsed."""
    expressions = list(map(parse, texts))
    if any(expression is None for expression in expressions):
        return
    varying = any(map(variables, texts))
    is_complex = any(symbol.name == "i" for expression in expressions for symbol in expression.free_symbols)
    for point in range(POINTS if varying else 1):
        try:
            values = [_evaluated(expression, point) for expression in expressions]
            values = [value if value.is_Rational else value.evalf(DIGITS) for value in values]
        except (ArithmeticError, TypeError, ValueError, AttributeError, RecursionError):
            return
        in_domain = is_complex or point < POINTS // 2 or all(value.is_extended_real for value in values)
        if in_domain and not any(value.has(sympy.nan, sympy.zoo) for value in values):
            yield values


def _close(first: Any, second: Any, digits: int = DIGITS - 15) -> bool:
    if first == second or not (first.is_finite and second.is_finite):
        return bool(first == second)
    if first.is_Rational and second.is_Rational and digits > 20:
        return False
    return bool(abs(first - second) * 10**digits <= max(abs(first), abs(second)))


def _is_rounding_of(text: str, other: str, value: Any) -> bool:
    """A decimal of six significant digits or more may stand for a number that has further ones."""
    decimal, others = _DECIMAL.fullmatch(text), _DECIMAL.fullmatch(other)
    if not decimal or len((decimal[1] + decimal[2]).lstrip("0")) < 6 or len(decimal[2]) < 4 or value.is_Integer:
        return False
    if others and len(others[2]) <= len(decimal[2]):
        return False
    return bool(abs(sympy.Rational(text) - value) * 10 ** len(decimal[2]) < 1)


def roughly_agree(first: str, second: str) -> bool:
    """Whether two approximations could be of one number. Text that starts with no decimal says nothing."""
    if not ((a := _DECIMAL.match(first)) and (b := _DECIMAL.match(second))):
        return True
    return bool(abs(sympy.Rational(a[0]) - sympy.Rational(b[0])) * 10 ** min(len(a[2]), len(b[2])) < 1)


def same_value(first: str, second: str) -> bool:
    # A label that went through binary floating point is right to about 15 digits.
    digits = 14 if re.search(r"\.\d{14}", f"{first} {second}") else DIGITS - 15
    points = 0
    for a, b in _values(first, second):
        if not (_close(a, b, digits) or _is_rounding_of(first, second, b) or _is_rounding_of(second, first, a)):
            return False
        points += 1
    return points > 0


def ratio(first: str, second: str) -> Any:
    """The constant by which `second` must be multiplied to give `first`. None if there is none, or it is 0."""
    ratios = [(a / b).evalf(DIGITS) for a, b in _values(first, second) if b != 0]
    return ratios[0] if len(ratios) > 1 and ratios[0] != 0 and all(_close(ratios[0], r) for r in ratios) else None
