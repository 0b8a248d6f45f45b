"""The prompts of a data source, tokenized when they are needed."""

import logging
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from relax.chat.arguments import Tools
from relax.config.data import DataSettings
from relax.config.registry import Schema
from relax.data import media
from relax.data.clips import ClipFormat
from relax.data.columns import Row
from relax.data.encoding import MediaFormat, PromptEncoder
from relax.data.records import FOR_TRAINING, Reading
from relax.data.rows import Rows
from relax.errors import BadRow, UsageError
from relax.media import KINDS, NO_MEDIA, Media
from relax.sample import Prompt

logger = logging.getLogger(__name__)

# Opening tokenizes prompts in a fixed random order until either budget is spent, which takes a second or two.
MEASURED_ROWS = 10_000
MEASURED_TOKENS = 1_000_000
MEDIA_COST = 20_000


class PromptSet:
    """Opening checks every row, and raises UsageError for a broken one or if no prompt fits in `max_tokens`."""

    def __init__(
        self,
        source: str | Sequence[str],
        settings: DataSettings,
        tokenizer: Any,
        max_tokens: int,
        processor: MediaFormat | None = None,
        schemas: tuple[Schema, ...] = ("prompts",),
        tools: Tools = (),
        reading: Reading = FOR_TRAINING,
        name: str = "",
        parses_rendered: bool = False,
    ) -> None:
        """`tools` are shown with the rows that name none of their own. `name` is the source's or the held-out set's.

        `parses_rendered` is for episodes that apply the chat template themselves, and so would apply it twice.
        """
        self._tools, self.name, self._parses_rendered = list(tools), name, parses_rendered
        self.max_tokens = max_tokens
        self._rows = Rows(source, settings, schemas, reading)
        self.source, self.schema, self.files = self._rows.source, self._rows.schema, self._rows.files()
        self.names, self.row_rewards = [name] if name else self._rows.names, self._rows.rewards
        self._encoder = PromptEncoder(tokenizer, settings, max_tokens, processor)
        self._settings, self._clips = settings, processor.clips if processor else ClipFormat()
        self._loading: dict[int, Future[Media]] = {}
        self._lengths: dict[int, int] = {}
        self._plain = self._begun = 0
        self._reported = False
        self._measure()
        self.fingerprint = self._rows.fingerprint
        self.longest = max(length for length in self._lengths.values() if length <= max_tokens)
        """The most tokens in a usable prompt, among those measured."""

    @property
    def sets(self) -> dict[str, "PromptSet"]:
        """By name, as a mixture has them."""
        return {self.name: self}

    def __len__(self) -> int:
        """The number of rows, usable or not."""
        return len(self._rows)

    def __iter__(self) -> Iterator[Prompt]:
        """Every usable prompt, in the file's order."""
        usable = 0
        for row in range(len(self)):
            self.expect(range(row, min(len(self), row + media.THREADS)))
            if prompt := self.get(row):
                usable += 1
                yield prompt
        if usable < len(self) and not self._reported:
            self._reported = True
            self.report_skipped(len(self) - usable)

    def get(self, row: int) -> Prompt | None:
        """Returns None if the prompt is over-long."""
        prompt = self._prompt(row)
        return prompt if len(prompt.tokens) <= self.max_tokens else None

    def expect(self, rows: Iterable[int]) -> None:
        """Starts to decode the clips of the rows that will be asked for next, and forgets those of any others."""
        if self._settings.multimodal_keys.keys() - {"image"}:
            self._loading = {row: self._loading.get(row) or media.threads().submit(self._media, row) for row in rows}

    def first(self) -> Prompt:
        return next(iter(self))

    def with_each_reward(self) -> list[Prompt]:
        """The first prompt, and the first that names each reward of its own."""
        return [self.first(), *map(self._prompt, self.row_rewards.values())]

    def questions(self) -> Iterator[int]:
        """A hash of each row's media and of what its user says, whatever the letter case and the spacing."""
        for row in map(self._row, range(len(self))):
            chat = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
            said = " ".join(message["content"] for message in chat if message["role"] == "user") or str(chat)
            shown = [(row.extras or {}).get(f"{kind}s") or [] for kind in KINDS]
            yield hash((" ".join(said.casefold().split()), str(shown)))

    def place(self, row: int) -> str:
        return self._rows.place(row)

    def report_skipped(self, count: int) -> None:
        message = "%s: skipped %d of %d prompts for being over %d tokens (--rollout-max-prompt-len)."
        logger.warning(message, self.source, count, len(self), self.max_tokens)

    def summary(self) -> str:
        lengths, sampled = self._lengths.values(), len(self._lengths) < len(self)
        text = f"{len(self):,} row{'s' * (len(self) != 1)}; "
        if sampled:
            text += f"in a random sample of {len(lengths):,}, "
        text += f"prompts have {min(lengths):,} to {max(lengths):,} tokens (median {statistics.median_low(lengths):,})."
        if over := [row for row, length in self._lengths.items() if length > self.max_tokens]:
            count = f"About {round(len(over) * len(self) / len(lengths)):,}" if sampled else f"{len(over):,}"
            text += (
                f" {count} over-long (more than {self.max_tokens:,} tokens, --rollout-max-prompt-len) "
                f"will be skipped, such as {self.place(min(over))}."
            )
        if self._plain and self._encoder.format.has_template:
            text += " Text prompts are sent as they are; an instruct model expects --apply-chat-template."
        if self._begun:
            text += f" {self._begun:,} end with an assistant's message, which the model will continue."
        return text

    def _row(self, index: int) -> Row:
        row = self._rows[index]
        if not (self._parses_rendered and (text := self._encoder.rendered(row.prompt))):
            return row
        extras = row.extras or {}
        try:
            messages = self._encoder.parsed(text, extras.get("tools", self._tools))
        except BadRow as problem:
            raise self._rows.error(index, str(problem)) from None
        *before, last = messages
        if isinstance(row.prompt, list) or any(message["role"] != "system" for message in before):
            return row._replace(prompt=messages)
        # Text stays text, since the user's code may read it.
        return row._replace(
            prompt=last["content"], extras=extras | {"system": before[0]["content"]} if before else extras
        )

    def _prompt(self, index: int) -> Prompt:
        row = self._row(index)
        extras = row.extras or {}
        try:
            files = self._loading.pop(index).result() if index in self._loading else self._media(index, extras)
            prompt = self._encoded(index, row, files, extras.get("tools", self._tools))
        except BadRow as problem:
            raise self._rows.error(index, str(problem)) from None
        return replace(prompt, source=self.name or self._rows.name_of(index, row), columns=row.columns or {})

    def _media(self, index: int, extras: dict[str, Any] | None = None) -> Media:
        if not self._settings.multimodal_keys:
            return NO_MEDIA
        return media.load(
            extras or self._rows[index].extras or {}, self._rows.folders(index), self._settings, self._clips
        )

    def _encoded(self, index: int, row: Row, files: Media, tools: list[dict[str, Any]]) -> Prompt:
        system = (row.extras or {}).get("system")
        tokens = self._encoder.encode(row.prompt, tools, files, system)
        return Prompt(
            index, row.prompt, row.label, tokens, row.metadata, files, tools, (), system, self._rows.has_extra_info
        )

    def _measure(self) -> None:
        for row in self._rows.shapes.values():
            self._prompt(row)
        for row in range(len(self)) if self._parses_rendered else ():
            self._row(row)
        tokens = 0
        for row in random.Random(0).sample(range(len(self)), min(len(self), MEASURED_ROWS)):
            tokens += self._measure_row(row) + MEDIA_COST * bool(self._settings.multimodal_keys)
            if tokens > MEASURED_TOKENS:
                break
        if min(self._lengths.values()) > self.max_tokens and not any(
            self._measure_row(row) <= self.max_tokens for row in range(len(self))
        ):
            raise UsageError(
                f"{self.source}: all {len(self):,} prompts are over the limit of {self.max_tokens:,} tokens; the "
                f"shortest has {min(self._lengths.values()):,}. Raise --rollout-max-prompt-len, or lower "
                "--rollout-max-response-len if the model's context sets the limit."
            )

    def _measure_row(self, row: int) -> int:
        if row not in self._lengths:
            prompt = self._prompt(row)
            self._lengths[row] = len(prompt.tokens)
            self._plain += self._encoder.is_plain_text(prompt.prompt)
            self._begun += isinstance(prompt.prompt, list) and prompt.prompt[-1]["role"] == "assistant"
        return self._lengths[row]


def row_rewards(sets: dict[str, PromptSet]) -> list[str]:
    """The rewards that these sets' rows name."""
    return sorted({name for each in sets.values() for name in each.row_rewards})
