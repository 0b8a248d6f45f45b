"""Tool calls as text: how models write them, and how a model whose template knows no tools is told of them."""

import contextlib
import json
import re
from typing import Any

from relax.sample import Messages

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"\s*<function=([^<>\s]{1,200})>")
_PARAMETER = re.compile(r"([^<>\s]{1,200})>\n?")
_JSON_CALL = re.compile(rf'(?<={OPEN})\s*+\{{(?:[^"<\\]|"(?:[^"\\\n]|\\.)*+")*+(?={CLOSE}|\Z)')

Call = dict[str, Any]
"""`name`, and `arguments` as a dict."""


def _loads(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return None


def _from_json(text: str) -> Call | None:
    value = _loads(text)
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    return {"name": value["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def _from_xml(text: str, tools: list[dict[str, Any]]) -> Call | None:
    """Qwen3.5's form. Only the tool's definition tells the text 7 from the number."""
    if not (function := _FUNCTION.match(text)):
        return None
    definition: Any = next((d for d in (t.get("function", t) for t in tools) if d.get("name") == function[1]), {})
    arguments = {}
    for piece in text.split("<parameter=")[1:]:
        if not (name := _PARAMETER.match(piece)) or "</parameter>" not in piece:
            return None
        raw, kind = piece[name.end() :].partition("</parameter>")[0].removesuffix("\n"), None
        with contextlib.suppress(KeyError, TypeError):
            kind = definition["parameters"]["properties"][name[1]]["type"]
        arguments[name[1]] = raw if kind == "string" or (value := _loads(raw)) is None else value
    return {"name": function[1], "arguments": arguments}


def _outline(text: str) -> str:
    """The text with its JSON calls blanked, since a tag in one's arguments is only text."""
    return _JSON_CALL.sub(lambda call: " " * len(call[0]) if _from_json(call[0]) else call[0], text)


def read_calls(text: str, tools: list[dict[str, Any]]) -> tuple[str, list[Call | None]]:
    """The reply without its calls, and the calls. One that cannot be read is None. Reasoning holds no calls."""
    thought, end, answer = _outline(text).rpartition("</think>")
    start = len(thought + end)
    if OPEN not in answer:  # Llama 3 answers with the bare object.
        call = _from_json(answer.removeprefix("<|python_tag|>")) if '"name"' in answer else None
        names = [tool.get("function", tool).get("name") for tool in tools]
        return (text[:start], [call]) if call and call["name"] in names else (text, [])
    before, *pieces = answer.split(OPEN)
    start += len(before)
    content, calls = text[:start], []
    for piece in pieces:
        blanked, _, after = piece.partition(CLOSE)
        body = text[start + len(OPEN) : start + len(OPEN) + len(blanked)]
        calls.append(_from_json(body) or _from_xml(body, tools))
        content += after
        start += len(OPEN) + len(piece)
    return content.strip(), calls


def with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients hold a call's arguments as JSON text, and templates want the object."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        parsed = _loads(arguments) if isinstance(arguments, str) else arguments
        calls.append(
            {"type": "function"} | call | {"function": {"name": function.get("name"), "arguments": parsed or {}}}
        )
    return message | {"tool_calls": calls} if calls else message


def spelled_out(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
    """Writes tools and calls into the messages' text, in the form that most open models know."""
    result = []
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
        lines = [message["content"]] * bool(message["content"]) + [f"{OPEN}{call}{CLOSE}" for call in calls]
        result.append({"role": message["role"], "content": "\n".join(lines)})
    if tools:
        listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        text = (
            f'You have these tools:\n{listing}\nTo call one, write {OPEN}{{"name": ..., "arguments": {{...}}}}{CLOSE}'
        )
        system = [result.pop(0)["content"]] if result[0]["role"] == "system" else []
        result.insert(0, {"role": "system", "content": "\n\n".join([*system, text])})
    return result
