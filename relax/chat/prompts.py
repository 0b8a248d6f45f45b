"""The prompt that generation would show before each reply of a conversation, in time linear in its turns.

Rendering every prefix takes quadratic time. But from one reply to the next, a template changes only the end of the
text, and that change shows in a window of the latest messages too. Some prompts are checked against the real rendering,
and a template that fails the check gets every prefix rendered.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from relax.sample import Messages

RENDERED_WHOLE = 32
"""Prompts of up to this many messages are never pieced together."""


class _Edit(NamedTuple):
    """Turns one prompt into the next."""

    kept: int
    added: str


def common_length(first: str, second: str) -> int:
    """Of their prefix. It compares slices, which is far faster than comparing characters."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if second.startswith(first[low:middle], low) else (low, middle - 1)
    return low


def prompts_before_replies(chat: Messages, render: Callable[[Messages], str]) -> Iterator[tuple[int, str]]:
    """Each reply's place in `chat`, and its prompt."""
    replies = [place for place, message in enumerate(chat) if place and message["role"] == "assistant"]
    edits = _edits(chat, replies, render) if len(chat) > RENDERED_WHOLE else None
    prompt = ""
    for number, place in enumerate(replies):
        prompt = prompt[: edits[number].kept] + edits[number].added if edits else render(chat[:place])
        yield place, prompt


def _edits(chat: Messages, replies: list[int], render: Callable[[Messages], str]) -> list[_Edit] | None:
    """None if the windows do not give the real prompts."""
    system = chat[:1] if chat[0]["role"] == "system" else []
    edits: list[_Edit] = []
    prompt, question, checked = "", len(system), 0
    for number, place in enumerate(replies):
        previous = replies[number - 1] if number else 0
        asked = [index for index in range(previous, place) if chat[index]["role"] == "user"]
        if place <= RENDERED_WHOLE or number < 2:
            edit = _Edit(0, render(chat[:place]))
        else:
            # A new question may rewrite everything since the last one. Otherwise only the latest step changes.
            start = question + 1 if asked else max(question + 1, replies[number - 2])
            head = [*system, chat[question]]
            old, new = render(head + chat[start:previous]), render(head + chat[start:place])
            shared = common_length(old, new)
            if not prompt.endswith(old[shared:]):
                return None
            edit = _Edit(len(prompt) - len(old) + shared, new[shared:])
        prompt = prompt[: edit.kept] + edit.added
        if edit.kept and (place >= 2 * checked or place == replies[-1]):
            checked = place
            if prompt != render(chat[:place]):
                return None
        edits.append(edit)
        question = asked[-1] if asked else question
    return edits
