"""Normalizes conversations from different clients and data sets to one form."""

import itertools
from typing import Any, TypeAlias

from relax.chat.arguments import as_json
from relax.chat.reasoning import KNOWN, Reasoning
from relax.errors import BadRow
from relax.sample import Messages

Message: TypeAlias = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def with_parsed_calls(message: Message, number: int) -> Message:
    """Parses arguments that OpenAI's clients send as JSON text, since templates need a dict. Some also need an id."""
    calls = []
    try:
        for place, call in enumerate(message["tool_calls"]):
            function = call.get("function", call)
            arguments = function.get("arguments") or {}
            arguments = as_json(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
                raise TypeError
            name = call.get("id") or call_id(number, place)
            function = {"name": function["name"], "arguments": arguments}
            calls.append({"id": name, "type": "function", "function": function})
    except (AttributeError, TypeError):
        raise BadRow("each of tool_calls must be an object with a function's name and its arguments in JSON") from None
    return message | {"tool_calls": calls}


def call_id(turn: int, place: int) -> str:
    """Mistral's templates take only ids of nine letters and digits."""
    return f"call{turn % 1000:03d}{place % 100:02d}"


def with_linked_results(messages: Messages) -> Messages:
    """Parses the calls, and links each tool result to the call whose id it names, or else to the next pending one."""
    linked: Messages = []
    waiting: Messages = []
    for number, message in enumerate(messages):
        if message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        elif message.get("tool_calls"):
            message = with_parsed_calls(message, number)
            waiting = list(message["tool_calls"])
        else:
            message, waiting = {key: value for key, value in message.items() if key != "tool_calls"}, []
        linked.append(message)
    return linked


def with_single_calls(messages: Messages) -> Messages:
    """Splits a reply with several calls into one reply per call, each followed by its result."""
    result: Messages = []
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        answers = list(itertools.takewhile(lambda m: m["role"] == "tool", messages[position : position + len(calls)]))
        position += len(answers)
        silent = {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": ""}
        for place, call in enumerate(calls):
            result.append((silent if place else message) | {"tool_calls": [call]})
            if answer := next((each for each in answers if each["tool_call_id"] == call["id"]), None):
                answers.remove(answer)
                result.append(answer)
    return result


def inline_markers(content: str, own: Reasoning) -> Reasoning | None:
    """The markers of any reasoning inside a reply's content. The start marker may have been in the prompt."""
    opened = next((each for each in (own, *KNOWN) if content.lstrip().startswith(each.start)), None)
    return opened or (own if own.answer_marker in content else None)


def reasoning_and_answer(message: Message, own: Reasoning | None) -> tuple[str, str]:
    """Splits a message into reasoning and answer. If the model has no markers (`own`), inline ones are plain text."""
    content = message["content"]
    if given := next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), ""):
        return given, content
    markers = own and inline_markers(content, own)
    return markers.split(content, opened=not markers.final) if markers else ("", content)
