"""The syntaxes in which models write tool calls.

Each call is parsed separately, in linear time, so a malformed call does not affect the others and a tag inside a JSON
string stays text.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from relax.chat.arguments import Tools, Untyped, as_json, coerce_arguments, literal_as_json
from relax.chat.reasoning import Reasoning

Call: TypeAlias = dict[str, Any]
"""A dict with `name` and `arguments`, which is itself a dict."""
Read: TypeAlias = Callable[[str, re.Match[str]], Any]
"""Takes a call's body and the match of its opener. Returns a call or a list of calls, in any of the usual shapes."""

_STRING = r'(?<!\\)"(?:[^"\\\n]|\\.)*"'
_QUOTED = r"(?<!\\)'(?:[^'\\]|\\.)*'"
_DOUBLE_QUOTED = _QUOTED.replace("'", '"')
_NAME = r"(?P<name>[^\s<>\[\]{}]{1,200})"
_NEVER_MATCHES = "(?!)"
_BAR = "\uff5c"


@dataclass(frozen=True)
class Syntax:
    marker: str
    """A model uses the syntax if its template or vocabulary contains this string."""
    opener: str
    closer: str
    read: Read
    strings: str = _STRING
    """Matches a string literal in the body. A closer inside one does not end the call."""
    wrapper: str = _NEVER_MATCHES
    """Matches the markup around a group of calls."""
    write: Callable[[list[Call]], str] | None = None
    """Formats calls as text, for a model whose template does not render them."""


def _read_json(body: str, _: re.Match[str]) -> Any:
    return as_json(body)


def _read_named_json(body: str, opener: re.Match[str]) -> Any:
    return {"name": opener["name"], "arguments": as_json(body.strip().removeprefix("```json").removesuffix("```"))}


def _parameters(body: str, opener: str, closer: str) -> dict[str, Any] | None:
    """XML-like arguments. A value runs to the last closer before the next argument, so it may hold tags."""
    first, *pieces = re.split(f"{closer}\\s*(?={opener.replace('?P<key>', '?:')}|\\Z)", body.strip())
    *pieces, rest = first, *pieces
    found = [re.match(opener, piece) for piece in pieces]
    if rest or not all(found):
        return None
    return {key["key"]: Untyped(key.string[key.end() :]) for key in found if key}


def _read_tagged(body: str, opener: re.Match[str]) -> Any:
    """Hermes' JSON, Qwen3.5's XML or GLM's keys and values."""
    body = body.strip()
    if function := re.match(f"<function={_NAME}>", body):
        inner = body[function.end() :].removesuffix("</function>")
        arguments = _parameters(inner, r"<parameter=(?P<key>[^<>\n]{1,200})>\n?", r"\n?</parameter>")
    elif function := re.match(rf"{_NAME}\s*(?=<arg_key>|\Z)", body):
        key = r"<arg_key>(?P<key>[^<>\n]{1,200})</arg_key>\s{0,8}<arg_value>"
        arguments = _parameters(body[function.end() :], key, "</arg_value>")
    else:
        return as_json(body)
    return {"name": function["name"], "arguments": arguments}


def _read_invoke(body: str, opener: re.Match[str]) -> Any:
    tag = re.escape(opener["space"]) + "parameter"
    key = rf'<{tag} name="(?P<key>[^"\n]{{1,200}})"(?: string="\w{{4,5}}")?>'
    return {"name": opener["name"], "arguments": _parameters(body, key, f"</{tag}>")}


def _read_gemma(body: str, opener: re.Match[str]) -> Any:
    """Parses Gemma's JSON, which has unquoted keys and a special token for the quote."""
    pieces = body.split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = [re.sub(r'(?<=[{,])\s*([^\s{}\[\],:"][^{}\[\],:"]*):', r'"\1":', piece) for piece in pieces[::2]]
    return {"name": opener["name"], "arguments": as_json("".join(pieces))}


_PYTHON_PIECE = re.compile(
    rf"""({_DOUBLE_QUOTED})|({_QUOTED})|(?<![\w.-])([A-Za-z_][\w.-]*)\s*([(=]?)|\)\s*,?""", re.DOTALL
)


def _read_python(body: str, _: re.Match[str]) -> Any:
    """Parses `f(a=1, b="x")` by rewriting it as a literal, since names may be keywords and constants may be JSON's."""

    def literal(piece: re.Match[str]) -> str:
        double, single, word, sign = piece.groups()
        if double or single:
            return repr(json.loads(double, strict=False)) if double else single.replace("\n", "\\n")
        if not word:
            return "}},"
        constant = {"true": "True", "false": "False", "null": "None"}.get(word, word)
        return {"(": f'{{"name": "{word}", "arguments": {{', "=": f'"{word}":', "": constant}[sign]

    try:
        listed = _PYTHON_PIECE.sub(literal, body.strip())
    except ValueError:
        return None
    return literal_as_json(listed if listed.startswith("[") else f"[{listed}]")


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_tagged(calls: list[Call]) -> str:
    return "\n".join(f"<tool_call>{_json_text(call)}</tool_call>" for call in calls)


def _write_python(calls: list[Call]) -> str:
    arguments = [", ".join(f"{key}={_json_text(value)}" for key, value in call["arguments"].items()) for call in calls]
    listed = ", ".join(f"{call['name']}({text})" for call, text in zip(calls, arguments, strict=True))
    return f"<|tool_call_start|>[{listed}]<|tool_call_end|>"


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', chr(0x2581))}{_BAR}>"


_PYTHON_STRINGS = f"{_DOUBLE_QUOTED}|{_QUOTED}"
_NEXT_MESSAGE = r"<\|(?:end|eom)\|><\|start\|>assistant|<\|end_message\|>(?:<\|message_model\|>)?"
HERMES = Syntax("<tool_call>", r"<tool_call>(?=\s*\{)", "</tool_call>", _read_json, write=_write_tagged)
TAGGED = Syntax("<tool_call>", "<tool_call>", "</tool_call>", _read_tagged, _NEVER_MATCHES)
SYNTAXES = (
    HERMES,
    TAGGED,
    # Mistral, as a name and its arguments or as a JSON list.
    Syntax(
        "[TOOL_CALLS]",
        rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w{{1,64}})?\[ARGS\]",
        r"(?=\[TOOL_CALLS\])",
        _read_named_json,
    ),
    Syntax("[TOOL_CALLS]", r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])", _read_json),
    # gpt-oss names the function before or after the channel.
    Syntax(
        "to=functions.",
        rf"(?:<\|channel\|>\w{{1,20}})? ?to=functions\.{_NAME}"
        r"(?:[\w ]|<\|(?:channel|constrain)\|>){0,40}<\|message\|>",
        r"<\|call\|>(?:<\|start\|>assistant)?",
        _read_named_json,
    ),
    Syntax(
        "<|tool_call>", rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", _read_gemma, r'<\|"\|>(?s:.*?)(?:<\|"\|>|\Z)'
    ),
    Syntax(
        _deepseek("tool call begin"),
        f"{_deepseek('tool call begin')}(?:function{_deepseek('tool sep')})?{_NAME}(?:{_deepseek('tool sep')})?",
        _deepseek("tool call end"),
        _read_named_json,
        wrapper=f"{_deepseek('tool calls begin')}|{_deepseek('tool calls end')}",
    ),
    # DeepSeek-V3.2 and later, MiniMax and Muse, each with its own prefix to the tags.
    Syntax(
        "invoke name=",
        r'(?: ?to=[\w.-]{1,200}<\|message\|><\w{1,20}:function_calls>\s)?<(?P<space>[^<>/]{0,20}?)invoke name="'
        r'(?P<name>[^"\n]{1,200})">',
        r"</[^<>]{0,20}invoke>",
        _read_invoke,
        _NEVER_MATCHES,
        rf"</?[^<>]{{0,20}}(?:calls|tool_call)>|{_NEXT_MESSAGE}",
    ),
    Syntax("<function_calls>", r"<function_calls>(?!\s*<)", "</function_calls>", _read_python, _PYTHON_STRINGS),  # OLMo
    Syntax(  # LFM
        "<|tool_call_start|>",
        r"<\|tool_call_start\|>",
        r"<\|tool_call_end\|>",
        _read_python,
        _PYTHON_STRINGS,
        write=_write_python,
    ),
    Syntax(  # Phi-4-mini
        "<|/tool_call|>",
        r"<\|tool_call\|>",
        r"<\|/tool_call\|>",
        _read_json,
        write=lambda calls: f"<|tool_call|>{_json_text(calls)}<|/tool_call|>",
    ),
    Syntax(  # Inkling
        "<|content_invoke_tool_json|>",
        r"(?<![\w.-])[\w.-]{0,200}<\|content_invoke_tool_json\|>",
        _NEXT_MESSAGE,
        _read_json,
        wrapper=_NEXT_MESSAGE,
    ),
)


def as_call(value: Any, tools: Tools) -> Call | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments: Any = next((value[key] for key in ("arguments", "parameters", "args") if key in value), {})
    arguments = as_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        return None
    return {"name": value["name"], "arguments": coerce_arguments(value["name"], arguments, tools)}


def _body_end(text: str, start: int, syntax: Syntax) -> tuple[int, int]:
    """The end offsets of a call's body and of its closer. An unclosed call runs to the end of the text."""
    for piece in re.compile(f"{syntax.strings}|(?P<closer>{syntax.closer})").finditer(text, start):
        if piece["closer"] is not None:
            return piece.span()
    return len(text), len(text)


def _bare_call(text: str, start: int, tools: Tools) -> tuple[int, Call] | None:
    """Llama 3 ends its reply with a bare JSON object. It counts as a call, not an answer, only if it names a tool."""
    opening = re.compile(r'(?:(?<![^\n>])|(?=<\|python_tag\|>))(?:<\|python_tag\|>)? *(?=\{\s*"(?:name|type)")')
    if found := opening.search(text, start):
        call = as_call(as_json(text[found.end() :]), tools)
        if call and call["name"] in [tool.get("function", tool).get("name") for tool in tools]:
            return found.start(), call
    return None


def read_calls(
    text: str, tools: Tools, syntaxes: Sequence[Syntax], markers: Reasoning, opened: bool = False
) -> tuple[str, list[Call | None]]:
    """Returns the reply without its calls, and the calls (None for a malformed one). Calls in reasoning are ignored.

    `opened` means that the prompt has already opened the reasoning.
    """
    openers = [re.compile(syntax.opener) for syntax in syntaxes]
    unnamed = "|".join(re.sub(r"\?P<\w+>", "?:", syntax.opener) for syntax in syntaxes)
    outside = re.compile(f"(?P<marker>{re.escape(markers.start)})|{unnamed}")
    # Inside reasoning, a JSON call is skipped as a unit, since its strings may contain the end marker.
    inside = re.compile(
        rf'(?P<marker>{re.escape(markers.end)})|<tool_call>\s*\{{(?:[^"<\\]|{_STRING})*(?=</tool_call>)'
    )
    kept: list[str] = []
    calls: list[Call | None] = []
    wrappers, copied, position = set(), 0, 0
    while found := (inside if opened else outside).search(text, position):
        position = found.end()
        if found["marker"]:
            opened = not opened
        elif not opened:
            matches = zip(syntaxes, (opener.match(text, found.start()) for opener in openers), strict=True)
            syntax, opener = next((syntax, match) for syntax, match in matches if match)
            end, position = _body_end(text, opener.end(), syntax)
            values = syntax.read(text[opener.end() : end], opener)
            calls += [as_call(value, tools) for value in (values if isinstance(values, list) and values else [values])]
            kept.append(text[copied : found.start()])
            wrappers.add(syntax.wrapper)
            copied = position
    if calls:
        return re.sub("|".join(sorted(wrappers)), "", "".join([*kept, text[copied:]])).strip(), calls
    if not opened and (bare := _bare_call(text, position, tools)):
        return text[: bare[0]].strip(), [bare[1]]
    return text, []
