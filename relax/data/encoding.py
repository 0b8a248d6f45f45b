"""Turns a prompt or a conversation into text, through the model's chat template, and into token ids."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

from relax.chat.arguments import Tools
from relax.chat.format import ChatFormat
from relax.chat.parsing import PromptParser
from relax.chat.template import tool_listing
from relax.config.data import DataSettings
from relax.data.clips import ClipFormat
from relax.data.tokens import ids_after
from relax.errors import BadRow
from relax.media import NO_MEDIA, PLACEHOLDERS, Item, Media
from relax.sample import Messages


class MediaFormat(Protocol):
    """How a model takes media."""

    kinds: tuple[str, ...]
    """Those that this job's messages may hold."""
    tokens: dict[str, int]
    """For each kind that the model takes, the token that stands for one feature of an item."""

    @property
    def clips(self) -> ClipFormat: ...

    def expand(self, item: Item, text: Callable[[int], str]) -> tuple[str, str]:
        """What the chat template writes for the item, and what the model reads there. `text` spells a token."""
        ...


class PromptEncoder:
    """Takes a transformers tokenizer. A huge prompt is encoded only far enough to exceed `max_tokens`."""

    def __init__(
        self,
        tokenizer: Any,
        settings: DataSettings,
        max_tokens: int | None = None,
        processor: MediaFormat | None = None,
    ) -> None:
        self._max_tokens, self.processor = max_tokens, processor
        self.tokenizer = tokenizer
        self._settings = settings
        self.format = ChatFormat(tokenizer, settings.apply_chat_template_kwargs, processor.kinds if processor else ())
        asked = self.format.has_template if settings.apply_chat_template is None else settings.apply_chat_template
        self._wraps_text = asked or bool(settings.system_prompt or settings.tool_key or settings.multimodal_keys)
        bos = tokenizer.bos_token_id
        self.bos = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self._special = [token.content for token in added if token.special and len(token.content) > 1]

    def rendered(self, prompt: str | Messages) -> str | None:
        """The prompt's text if it is already templated, else None. Data sets may store it as a single user message."""
        if isinstance(prompt, list) and (len(prompt) > 1 or prompt[0]["role"] != "user"):
            return None
        text = prompt if isinstance(prompt, str) else prompt[0]["content"]
        return text if self.format.is_rendered(text) else None

    def parsed(self, text: str, tools: Tools) -> Messages:
        """The messages of a rendered prompt."""
        if any(mark in text for mark in self._marks) or not (messages := self._parser.messages(text, tools)):
            raise BadRow(
                "the prompt has been through a chat template, and its messages cannot be read back. Tools, "
                "environments and agents render the conversation at each turn. Give the prompt as messages or as plain "
                "text, or give the --apply-chat-template-kwargs that it was rendered with"
            )
        return messages

    @cached_property
    def _parser(self) -> PromptParser:
        return PromptParser(self.format.template)

    def is_plain_text(self, prompt: str | Messages) -> bool:
        """Whether the model sees this prompt with no chat markup."""
        return isinstance(prompt, str) and not self._wraps_text and not self.rendered(prompt)

    def as_chat(self, prompt: str | Messages, system: str | None = None) -> Messages | None:
        """The prompt as messages, or None if it needs no template. `system` is the row's own system message."""
        if self.rendered(prompt) or (isinstance(prompt, str) and not self._wraps_text):
            return None
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt.removeprefix(self.tokenizer.bos_token or "")}]
        return self._with_system(prompt, system)

    def _with_system(self, messages: Messages, system: str | None = None) -> Messages:
        system = system or self._settings.system_prompt
        if system and messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages]
        return messages

    def as_text(self, prompt: str | Messages, tools: Tools = (), system: str | None = None) -> str:
        """The text of a non-chat prompt. Plain text follows the row's system message and tools, as paragraphs."""
        paragraphs = [system, tool_listing(tools) if tools else None, str(prompt)]
        return self.rendered(prompt) or "\n\n".join(filter(None, paragraphs))

    def with_bos(self, text: str) -> str:
        return text if not self.bos or text.startswith(self.tokenizer.bos_token) else self.tokenizer.bos_token + text

    def encode(
        self, prompt: str | Messages, tools: Tools = (), media: Media = NO_MEDIA, system: str | None = None
    ) -> list[int]:
        if chat := self.as_chat(prompt, system):
            return self.ids(self.expanded(self.render(chat, tools), media))
        # By default a tokenizer adds a BOS even to text that has one, and some add an EOS.
        return self.after_bos(self.ids(self.expanded(self.as_text(prompt, tools, system), media)))

    def after_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.bos else self.bos + ids

    def render(self, messages: Messages, tools: Tools = ()) -> str:
        """Renders the messages for generation. If the last one is the assistant's, the model continues it."""
        begun = messages[-1]["role"] == "assistant"
        return self.format.template.render(self._with_system(messages), tools, begun=begun)

    def defused(self, text: str, *, keep_placeholders: bool = False) -> str:
        """Escapes untrusted text so that no part of it becomes a special token, such as the end of a turn."""
        marks = [PLACEHOLDERS[kind] for kind in self.format.kinds]
        for token in (each for each in (*marks, *self._special) if not (keep_placeholders and each in marks)):
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def marked_in(self, text: str, media: Media) -> Media:
        """The first of the media: as many of each kind as a rendered text has places for."""
        return Media(**{f"{kind}s": media[kind][: text.count(mark)] for mark, kind in self._marks.items()})

    @cached_property
    def _marks(self) -> dict[str, str]:
        tokens = self.processor.tokens.items() if self.processor else ()
        return {mark: kind for kind, token in tokens if (mark := self.tokenizer.convert_ids_to_tokens(token))}

    def expanded(self, text: str, media: Media) -> str:
        """Gives each item in a rendered text as many tokens as it needs."""
        if not self.processor:
            return text
        for mark, kind in self._marks.items():
            if (count := text.count(mark)) != len(media[kind]):
                raise BadRow(f"the model's input marks {count} {kind}s, but there are {len(media[kind])}")
        pieces, done, waiting = [], 0, {mark: iter(media[kind]) for mark, kind in self._marks.items()}
        for found in re.finditer("|".join(map(re.escape, waiting)), text) if media else ():
            short, long = self.processor.expand(next(waiting[found[0]]), self.tokenizer.convert_ids_to_tokens)
            start = found.start() - short.index(found[0])
            start, end = (start, start + len(short)) if text.startswith(short, start) else found.span()
            pieces += [text[done:start], long]
            done = end
        return "".join([*pieces, text[done:]])

    def ids(self, text: str, after: str = "") -> list[int]:
        # Tokenizing takes over a hundred times a text's size in memory.
        if self._max_tokens and len(text) > (enough := max(2**18, 16 * self._max_tokens)):
            start = self.ids(text[:enough], after)
            if len(start) > 2 * self._max_tokens:
                return start
        if not (ids := ids_after(self.tokenizer, after, text)):
            raise BadRow("the model's tokenizer turns the prompt into no tokens")
        return ids
