"""Renders the generation prompt before each reply of a conversation, in time linear in the number of turns.

Rendering every prefix takes quadratic time. But from one reply to the next, a template changes only the end of the
text, and that change shows in a window of the latest messages too. Some prompts are checked against the real rendering,
and a template that fails the check gets every prefix rendered.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from relax.sample import Messages

FULL_RENDER_LIMIT = 32
"""Prompts of up to this many messages are always rendered in full."""


class _Edit(NamedTuple):
    """Turns one prompt into the next."""

    kept: int
    added: str


def common_length(first: str, second: str) -> int:
    """The length of the common prefix. Comparing slices is far faster than comparing characters."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if second.startswith(first[low:middle], low) else (low, middle - 1)
    return low


def prompts_before_replies(chat: Messages, render: Callable[[Messages], str]) -> Iterator[tuple[int, str]]:
    """Yields each reply's index in `chat`, and its prompt."""
    replies = [place for place, message in enumerate(chat) if place and message["role"] == "assistant"]
    edits = _edits(chat, replies, render) if len(chat) > FULL_RENDER_LIMIT else None
    prompt = ""
    for number, place in enumerate(replies):
        prompt = prompt[: edits[number].kept] + edits[number].added if edits else render(chat[:place])
        yield place, prompt


def _edits(chat: Messages, replies: list[int], render: Callable[[Messages], str]) -> list[_Edit] | None:
    """Returns None if the windowed rendering does not reproduce the full prompts."""
    system = chat[:1] if chat[0]["role"] == "system" else []
    edits: list[_Edit] = []
    prompt, question, checked = "", len(system), 0
    for number, place in enumerate(replies):
        previous = replies[number - 1] if number else 0
        asked = [index for index in range(previous, place) if chat[index]["role"] == "user"]
        if place <= FULL_RENDER_LIMIT or number < 2:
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
