"""Decides whether an answer equals the label. A part of either that cannot be parsed is never ignored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from relax.rewards.maths.notation import HEDGE, is_words, normalised, split, unwrapped, with_unit, without_text_commands
from relax.rewards.maths.values import is_number, ratio, roughly_agree, same_value, variables

LONGEST_ANSWER, MOST_ITEMS, DEEPEST_NESTING = 2000, 64, 24

_SEPARATORS = (",", ";", "and", "or", r"\cup")
_FLIPPED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le", "=": "=", r"\ne": r"\ne"}
_OPTION = re.compile(r"(?i:option |choice )?(?:\(\s*([A-J])\s*\)|([A-J])(?:[.:)](?!\d)|$))\s*(.*)")
_VARIABLE = r"(?:\\(?!pi|infty)[a-zA-Z]+|[a-zA-Z])(?:_(?:\w|\{.{1,20}?\}))?"
_NAME = re.compile(
    rf"(?:m? ?\\(?:angle|triangle) ?)?[A-Z]{{1,4}}|[a-zA-Z][a-zA-Z ]{{2,}}|\\[a-z]+ ?\{{[a-zA-Z ]+\}}"
    rf"|{_VARIABLE}(?:'*|\^\{{.{{1,8}}\}})(?: ?\([\w ,\\]+\))?|\({_VARIABLE}(?:, ?{_VARIABLE})+\)"
)
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")


@dataclass(frozen=True)
class _Item:
    value: str
    name: str = ""
    """The x of `x = 2`, or of `x > 2`, whose value is then an interval."""
    working: str = ""
    """The `1 + 1` of `x = 1 + 1 = 2`."""
    approximation: str = ""


def equal(answer: str, gold: str) -> bool:
    if not answer.strip() or max(len(answer), len(gold)) > LONGEST_ANSWER:
        return bool(answer.strip()) and answer.strip() == gold.strip()
    answer, gold = normalised(answer), normalised(gold)
    if _spelling(answer) == _spelling(gold):
        return bool(_spelling(gold))
    if _nesting(answer) > DEEPEST_NESTING:
        return False
    if (verdict := _same_option(answer, gold)) is not None:
        return verdict
    answer, gold = _without_option(answer), _without_option(gold)
    # 1,000 may be one number or two, so both readings are tried.
    readings = {(answer, gold), (_without_thousands(answer), _without_thousands(gold))}
    return any(_same_collection(*each) for each in readings if not re.search(r"\d,0\d\d(?!\d)", " ".join(each)))


def _spelling(text: str) -> str:
    text = re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"\s+", " ", without_text_commands(text)))
    return re.sub(r"(?<=[\^_])\{(\w)\}(?!\d)", r"\1", text)


def _nesting(text: str) -> int:
    depth = deepest = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        deepest = max(deepest, depth)
    return deepest


def _without_thousands(text: str) -> str:
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def _same_option(answer: str, gold: str) -> bool | None:
    """For a multiple choice. None unless both name an option, or if one is only a value."""
    answer = without_text_commands(answer)
    wanted = _OPTION.fullmatch(without_text_commands(gold))
    said = _OPTION.fullmatch(answer.upper() if re.fullmatch(r"\(?[a-j]\)?", answer) else answer)
    if not wanted or not said or (wanted[2] and wanted[3]) or said[3].startswith(tuple("+/^=")):
        return None
    hedges = re.search(r"\([A-J]\)|(?:^|\b(?:or|and) |[,/] ?)[A-J]\b(?! [a-z])|\b[A-J][.)] ", said[3])
    return (said[1] or said[2]) == (wanted[1] or wanted[2]) and not hedges


def _without_option(text: str) -> str:
    option = re.fullmatch(r"\(\s*[A-J]\s*\)\s*([^+].*)", text)
    return option[1] if option else text


def _items(text: str) -> list[_Item]:
    """The members of a list, a set or a union, with both signs of a ±."""
    items: list[_Item] = []
    for part in filter(None, split(text, _SEPARATORS)[::2]):
        item = _item(part)
        name, value = item.name, item.value
        brackets, inner = unwrapped(value)
        condition = split(inner, ("|", ":"))
        if brackets == r"\{\}" and len(condition) > 2 and re.fullmatch(rf"{_VARIABLE}(?: ?\\in .*)?", condition[0]):
            items += [_Item(item.value) for item in _items("".join(condition[2:]))]
        elif brackets in (r"\{\}", "{}"):
            items += [_Item(item.value, item.name or name) for item in _items(inner)]
        elif re.search(r"\\(?:pm|mp)(?![a-zA-Z])", value):
            items += [_Item(value.replace(r"\pm", pm).replace(r"\mp", mp), name) for pm, mp in ("+-", "-+")]
        else:
            items.append(item)
    return items


def _item(text: str) -> _Item:
    """Takes `x =` off a value, and writes an inequality in one variable as an interval."""
    exact, *approximations = split(text, (r"\approx",))[::2]
    if approximations and exact and not _NAME.fullmatch(exact):
        is_rounded = len(approximations) == 1 and is_number(with_unit(approximations[0])[0])
        return replace(_item(exact), approximation=approximations[0]) if is_rounded else _Item(text)
    text = "=".join(filter(None, [exact, *approximations]))
    parts = split(text, (*_FLIPPED, r"\in"))
    sides, signs = parts[::2], parts[1::2]
    if signs and set(signs) <= {"=", r"\in"}:
        sides = sides[::-1] if _NAME.fullmatch(sides[-1]) and not _NAME.fullmatch(sides[0]) else sides
        if _NAME.fullmatch(sides[0]):
            return _Item(sides[-1], _spelling(sides[0]), "=".join(sides[1:-1]))
        is_calculation = all(is_number(with_unit(side)[0]) for side in sides[:-1] if side)
        if is_calculation and not variables(sides[-1]):
            return _Item(sides[-1], "", "=".join(sides[:-1]))
    if signs and set(signs) <= {">", r"\ge"}:
        sides, signs = sides[::-1], [_FLIPPED[sign] for sign in reversed(signs)]
    if signs and set(signs) <= {"<", r"\le"}:
        if len(sides) == 2 and re.fullmatch(_VARIABLE, sides[0]) and not variables(sides[1]):
            sides, signs = [r"-\infty", *sides], ["<", *signs]
        elif len(sides) == 2 and not variables(sides[0]):
            sides, signs = [*sides, r"\infty"], [*signs, "<"]
        if len(sides) == 3 and re.fullmatch(_VARIABLE, sides[1]):
            opening, closing = "(["[signs[0] != "<"], ")]"[signs[1] != "<"]
            return _Item(f"{opening}{sides[0]},{sides[2]}{closing}", _spelling(sides[1]))
    return _Item(text)


def _same_collection(answer: str, gold: str) -> bool:
    said, wanted = _items(answer), _items(gold)
    if not said or not wanted or max(len(said), len(wanted)) > MOST_ITEMS:
        return False
    # x = 1, y = 2 is the pair (1, 2), and so is 1, 2.
    for many, one in ((said, wanted), (wanted, said)):
        brackets, inner = unwrapped(one[0].value)
        if len(many) > 1 and len(one) == 1 and brackets == "()" and _in_order(many, _items(inner)):
            return True
    names = [{item.name for item in items} for items in (said, wanted)]
    if {""} in names and len({name.partition("_")[0] for name in set.union(*names) - {""}}) > 1:
        return _in_order(said, wanted)
    if len(wanted) == 2 and len({name.partition("_")[0] for name in set.union(*names) - {""}}) == 1:
        # Which root is x_1 and which x_2 is arbitrary.
        said, wanted = ([replace(item, name="") for item in items] for items in (said, wanted))
    matches = [[_same_item(a, b) for b in wanted] for a in said]
    # One value may be given in two forms, but a label that repeats a value asks for as many.
    counts = [sum(column) for column in zip(*matches, strict=True)]
    repeats = [sum(_spelling(a.value) == _spelling(b.value) and a.name == b.name for a in wanted) for b in wanted]
    return all(map(any, matches)) and all(count >= needed for count, needed in zip(counts, repeats, strict=True))


def _in_order(said: Sequence[_Item], wanted: Sequence[_Item]) -> bool:
    return len(said) == len(wanted) and all(map(_same_item, said, wanted))


def _same_item(said: _Item, wanted: _Item) -> bool:
    names = {re.sub(r"^\w\(x\)$", "y", item.name) for item in (said, wanted)} - {""}
    if len(names) < 2 and _same(said.value, wanted.value):
        if said.working and wanted.working and not _same(said.working, wanted.working):
            return False
        return roughly_agree(said.approximation, wanted.approximation)
    first, second = (split(f"{i.name}={i.value}" if i.name else i.value, tuple(_FLIPPED)) for i in (said, wanted))
    if len(first) != 3 or len(second) != 3:
        return False
    left, right = (f"{sides[0]}-({sides[2]})" for sides in (first, second))
    # The label x = 5 asks for the solution, which 2x = 10 is not.
    if (wanted.name and len(variables(right)) < 2) or (factor := ratio(left, right)) is None:
        return False
    return first[1] == (second[1] if factor.is_positive else _FLIPPED[second[1]])


def _same(answer: str, gold: str) -> bool:
    if _spelling(answer) == _spelling(gold):
        return True
    if is_words(answer) and is_words(gold):
        return _spelling(answer).casefold() == _spelling(gold).casefold()
    (said, inner), (wanted, golds) = _sequence(answer), _sequence(gold)
    if inner or golds:
        return said == wanted and len(inner) == len(golds) and all(map(_same_collection, inner, golds))
    if HEDGE.search(answer):
        return False
    (value, units), (gold_value, gold_units) = with_unit(answer), with_unit(gold)
    if units and gold_units and not (units <= gold_units or gold_units <= units):
        return False
    return any(_same_number(*pair) for pair in dict.fromkeys([(value, gold_value), (answer, gold)]))


def _sequence(text: str) -> tuple[str, list[str]]:
    """The brackets and the entries of a tuple, an interval or a matrix. A vector is a tuple."""
    brackets, inner = unwrapped(text)
    if brackets.startswith(r"\begin"):
        rows = [split(row, ("&",))[::2] for row in split(inner, ("\\\\",))[::2] if row]
        is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
        return "()" if is_vector else str(list(map(len, rows))), [entry for row in rows for entry in row]
    entries = split(inner, (",",))[::2] if brackets else []
    return ("()" if len(entries) > 2 and brackets == "[]" else brackets, entries) if len(entries) > 1 else ("", [])


def _same_number(answer: str, gold: str) -> bool:
    """A base or a percent sign may be left out, but not changed."""
    based = [re.fullmatch(r"([\dA-F.]*\d[\dA-F]*)(?: ?_ ?\{? ?(\d+) ?\}?)?", text) for text in (answer, gold)]
    if based[0] and based[1] and (bases := {each[2] for each in based if each} - {None}):
        return len(bases) == 1 and based[0][1] == based[1][1]
    if all(re.fullmatch(r"\d\d?:\d\d(?::\d\d)?", text) for text in (answer, gold)):  # A time of day, and no ratio.
        return answer.lstrip("0") == gold.lstrip("0")
    bare = [text.removesuffix(r"\%").strip() for text in (answer, gold)]
    shares = [
        rf"\frac{{{text}}}{{100}}" if text != given else text for text, given in zip(bare, (answer, gold), strict=True)
    ]
    return same_value(*bare) or (shares != bare and same_value(*shares))
