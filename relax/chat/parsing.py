"""Recovers the messages of a prompt that has been through the chat template."""

import json
import re

from relax.chat.arguments import Tools
from relax.chat.template import ANSWER, ANSWERED, ASKED, MARKUP, NOTE, QUESTION, Template
from relax.errors import BadRow
from relax.sample import Messages

_ROLES = {NOTE: "system", QUESTION: "user", ANSWER: "assistant"}
MAX_FRAMES = 256


class PromptParser:
    """Renders a probe conversation with as many turns as the text has, and reads what stands in its words' places."""

    def __init__(self, template: Template) -> None:
        self._template, self._bos = template, template.tokenizer.bos_token or ""
        self._turn_marks = {*MARKUP.findall(template.bridge), *MARKUP.findall(template.opening)[-1:]}
        self._frames: dict[tuple[int, bool, str], list[str]] = {}

    def messages(self, text: str, tools: Tools = ()) -> Messages | None:
        """None unless the text is plain turns that end with the generation prompt. It may already list `tools`."""
        turns = text.count(self._template.header)
        for listed in [tools, ()] if tools else [()]:
            for has_system in (False, True):
                if found := self._filled(self._frame(turns, has_system, listed), self._trimmed(text)):
                    return found
        return None

    def _trimmed(self, text: str) -> str:
        return text.strip().removeprefix(self._bos).lstrip()

    def _frame(self, turns: int, has_system: bool, tools: Tools) -> list[str]:
        """The template's own text and the probe's words, in turn. Empty if the template refuses the probe."""
        if (key := (turns, has_system, json.dumps(tools))) not in self._frames:
            if len(self._frames) >= MAX_FRAMES:
                self._frames.clear()
            probe = [{"role": "system", "content": NOTE}] * has_system + [ASKED, ANSWERED] * (turns - 1) + [ASKED]
            try:
                self._frames[key] = re.split(
                    f"({'|'.join(_ROLES)})", self._trimmed(self._template.render(probe, tools))
                )
            except BadRow:
                self._frames[key] = []
        return self._frames[key]

    def _filled(self, frame: list[str], text: str) -> Messages | None:
        if not (frame and text.startswith(frame[0]) and text.endswith(frame[-1])):
            return None
        rest, contents = text.removeprefix(frame[0]).removesuffix(frame[-1]), []
        for between in frame[2:-1:2]:
            if not between or between not in rest:
                return None
            content, _, rest = rest.partition(between)
            contents.append(content)
        contents.append(rest)
        if any(mark in content for content in contents for mark in self._turn_marks):
            return None
        return [{"role": _ROLES[word], "content": text} for word, text in zip(frame[1::2], contents, strict=True)]
