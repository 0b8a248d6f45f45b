"""Turns a row's prompt into the token ids that an engine continues."""

import contextlib
from typing import Any

from relax.config.data import DataSettings
from relax.data.records import BadRow
from relax.sample import Messages

USUAL_ROLES = ("system", "user", "assistant", "tool")


class PromptEncoder:
    """`tokenizer` is one from transformers. A huge prompt is encoded only far enough to pass `max_tokens`."""

    def __init__(self, tokenizer: Any, settings: DataSettings, max_tokens: int | None = None) -> None:
        self._max_tokens = max_tokens
        self._tokenizer = tokenizer
        self._settings = settings
        self.has_template = bool(getattr(tokenizer, "chat_template", None))
        self._wraps_text = settings.apply_chat_template or bool(settings.system_prompt)
        bos = tokenizer.bos_token_id
        self._bos = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        self._turn_marker = self._find_turn_marker()

    def is_plain_text(self, prompt: str | Messages) -> bool:
        """Whether the model sees this prompt with no chat markup."""
        return isinstance(prompt, str) and not self._wraps_text and not self._is_rendered(prompt)

    def encode(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, list):
            return self._ids(self._render(prompt))
        if self._wraps_text and not self._is_rendered(prompt):
            content = prompt.removeprefix(self._tokenizer.bos_token or "")
            return self._ids(self._render([{"role": "user", "content": content}]))
        # Left to itself, a tokenizer adds a BOS to text that has one already, and some add an EOS.
        ids = self._ids(prompt)
        return ids if ids[:1] == self._bos else self._bos + ids

    def _ids(self, text: str) -> list[int]:
        # Tokenizing takes over a hundred times a text's size in memory.
        if self._max_tokens and len(text) > (enough := max(2**18, 16 * self._max_tokens)):
            start = self._ids(text[:enough])
            if len(start) > 2 * self._max_tokens:
                return start
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not ids:
            raise BadRow("the model's tokenizer turns the prompt into no tokens")
        return ids

    def _render(self, messages: Messages) -> str:
        if not self.has_template:
            raise BadRow(
                "the prompt needs a chat template, and the model's tokenizer has none. Use an instruct model, "
                "or text prompts without --apply-chat-template and --system-prompt"
            )
        system = self._settings.system_prompt
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        begun = messages[-1]["role"] == "assistant"
        text = self._apply(messages, add_generation_prompt=not begun, continue_final_message=begun)
        for message in messages:
            # Many templates pass over a role that they do not know. The model would then answer an empty question.
            if message["role"] not in USUAL_ROLES and message["content"].strip() not in text:
                roles = ", ".join(USUAL_ROLES)
                raise BadRow(f"the model's chat template leaves out the role {message['role']!r}. Use one of {roles}")
        return text

    def _apply(self, messages: Messages, **options: bool) -> str:
        arguments = {**options, **self._settings.apply_chat_template_kwargs, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **arguments))
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the model's chat template refuses the prompt: {error}") from None

    def _is_rendered(self, text: str) -> bool:
        return bool(self._turn_marker) and text.rstrip().endswith(self._turn_marker)

    def _find_turn_marker(self) -> str:
        """What the template appends to open the model's turn, if that is markup which no ordinary text ends with."""
        if self.has_template:
            with contextlib.suppress(BadRow):
                chat = [{"role": "user", "content": "a"}]
                closed, opened = (self._apply(chat, add_generation_prompt=add) for add in (False, True))
                marker = opened.removeprefix(closed).strip()
                if any(token in marker for token in self._tokenizer.get_added_vocab() if token.strip()):
                    return marker
        return ""
