"""The model's tokenizer and limits, and the data as that model will see it."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from relax.backends import models
from relax.backends.media import Processor, processor_of
from relax.backends.protocols import Sampling
from relax.chat.format import ChatFormat
from relax.config.registry import Schema
from relax.config.settings import Settings
from relax.config.sources import COLUMN_SETTINGS, paths_of
from relax.data.encoding import PromptEncoder
from relax.data.examples import ExampleSet
from relax.data.mixture import Mixture, Prompts
from relax.data.prompts import PromptSet
from relax.data.records import VERSION, Reading
from relax.errors import UsageError
from relax.importing import named
from relax.rollout.environments import episode_fn, own_tasks
from relax.rollout.episodes import BySource, Episodes
from relax.rollout.generation import Generate, SingleTurn, seed_of
from relax.rollout.openai_api import AgentSessions
from relax.rollout.tools import Toolbox
from relax.rollout.turns import MultiTurn


class NoModel(UsageError):
    """The model's config cannot be found."""


@dataclass(frozen=True)
class Task:
    settings: Settings
    config: Any
    tokenizer: Any
    stop_token_ids: tuple[int, ...]
    data_version: int = VERSION

    @classmethod
    def of(cls, settings: Settings) -> "Task":
        name = settings.hf_checkpoint
        if not name:
            raise NoModel("no model is set. Give a Hugging Face name or folder as --hf-checkpoint.")
        try:
            models.model_folder(name, weights=False)
        except UsageError as error:
            raise NoModel(str(error)) from None
        config = models.load_config(name, settings.trust_remote_code)
        if settings.algorithm_spec.trains_scorer:
            models.refuse_unless_scorer(config, name)
        elif models.has_score_head(config):
            raise UsageError(f"{name} gives scores, not text. It goes to --reward-model or --critic-load.")
        models.refuse_unless_causal(config, name)
        tokenizer = models.load_tokenizer(name, settings.trust_remote_code)
        stops = models.stop_token_ids(name, tokenizer) | set(settings.rollout_stop_token_ids)
        stops.update(models.media_tokens(config).values())  # One that is sampled would have nothing behind it.
        return cls(settings, config, tokenizer, tuple(sorted(stops)))

    @property
    def context(self) -> int:
        return models.context_length(self.config)

    @cached_property
    def processor(self) -> Processor | None:
        processor = processor_of(self.config, self.settings, self.processor_folder)
        if processor and self.settings.multimodal_keys:
            processor.image_processor  # noqa: B018 (a missing extra or a wrong option should stop the job now)
        return processor

    @property
    def processor_folder(self) -> Path | None:
        return models.model_folder(self.settings.hf_checkpoint, weights=False)

    def _as_read(self, settings: Settings) -> Settings:
        return settings.replace(apply_chat_template=True) if settings.has_chat_episodes else settings

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat(
            self.tokenizer, self.settings.apply_chat_template_kwargs, self.processor.kinds if self.processor else ()
        )

    def _prompts(self, source: str | list[str], settings: Settings, held_out: bool, name: str) -> PromptSet:
        reading = Reading(self.data_version, held_out)
        if not settings.algorithm_spec.use_rollout:
            return self._examples(source, settings, settings.algorithm_spec.schemas, reading, name)
        response_flag = "--eval-max-response-len" if held_out else "--rollout-max-response-len"
        response = (held_out and settings.eval_max_response_len) or settings.rollout_max_response_len
        context, asked = self.context, settings.rollout_max_prompt_len
        if (asked or 1) + response > context:
            prompt = f"--rollout-max-prompt-len {asked}" if asked else "a prompt"
            raise UsageError(
                f"{prompt} plus {response_flag} {response} is longer than the model's context, {context} tokens."
            )
        arguments = self._as_read(settings), self.tokenizer, asked or context - response, self.processor
        tools, parses = Toolbox(settings).definitions, settings.has_chat_episodes
        return PromptSet(source, *arguments, tools=tools, reading=reading, name=name, parses_rendered=parses)

    def _examples(
        self, source: str | list[str], settings: Settings, schemas: tuple[Schema, ...], reading: Reading, name: str = ""
    ) -> PromptSet:
        limit = self.context
        if asked := settings.rollout_max_prompt_len:
            limit = min(
                limit, asked + settings.rollout_max_response_len * (settings.max_turns if settings.drivers else 1)
            )
        scorer, tools = self.config if settings.algorithm_spec.trains_scorer else None, Toolbox(settings).definitions
        arguments = self._as_read(settings), self.tokenizer, limit, self.processor, schemas, tools
        return ExampleSet(source, *arguments, reading, name, scorer=scorer)

    def _opened(self, paths: list[str], settings: Settings, held_out: bool, name: str) -> PromptSet:
        """Without paths, the rows are the environment's own tasks."""
        with naming(name, held_out, self.settings):
            if paths:
                return self._prompts(paths, settings, held_out, name)
            if not settings.has_own_tasks:
                raise UsageError("no data is set. Give a file of prompts as --prompt-data.")
            standard = settings.replace(**{key: Settings.model_fields[key].default for key in COLUMN_SETTINGS})
            stem = re.sub(r"\W+", "_", str(settings.environment).rpartition(":")[2].rpartition("/")[2])
            with named(own_tasks(settings, held_out), stem if stem.isidentifier() else "tasks") as rows:
                prompts = self._prompts(rows, standard, held_out, name)
            prompts.source = prompts.files = f"the tasks of {settings.environment}"
            return prompts

    def training_prompts(self) -> Prompts:
        sources = self.settings.by_source()
        sets = {name: self._opened(paths_of(s.prompt_data), s, False, name) for name, s in sources.items()}
        weights = {source.name: source.weight for source in self.settings.sources}
        return Mixture(sets, weights) if weights else sets[""]

    def demonstrations(self) -> PromptSet | None:
        source = self.settings.sft_data
        return (
            self._examples(source, self.settings, ("demonstrations",), Reading(self.data_version)) if source else None
        )

    def held_out_prompts(self) -> dict[str, PromptSet]:
        data, sets = self.settings.eval_prompt_data, self.settings.by_held_out_set()
        return {name: self._opened(paths_of(data[name]), s, True, name) for name, s in sets.items()}

    def training_episodes(self, generate: Generate, sessions: AgentSessions | None = None) -> Episodes:
        s, sources = self.settings, self.settings.by_source()
        size, room = s.n_samples_per_prompt, asyncio.Semaphore(s.episode_concurrency)
        sampling = Sampling(
            s.rollout_max_response_len, s.rollout_temperature, s.rollout_top_p, s.rollout_top_k, self.stop_token_ids
        )
        own = {name: replace(sampling, max_new_tokens=each.rollout_max_response_len) for name, each in sources.items()}
        single = SingleTurn(generate, self.format, sampling, size, s.seed, own)
        episodes = {
            name: self._turns(each, generate, sessions, own[name], size, s.seed, room) if each.drivers else single
            for name, each in sources.items()
        }
        return BySource(episodes, size) if s.sources else episodes[""]

    def held_out_episodes(self, s: Settings, generate: Generate, sessions: AgentSessions | None = None) -> Episodes:
        """`s` are the settings of one set."""
        size, seed, temperature = s.n_samples_per_eval_prompt, seed_of(s.seed, "eval"), s.eval_temperature
        if temperature is None:
            temperature = s.rollout_temperature if size > 1 else 0.0
        length, top_p = s.eval_max_response_len or s.rollout_max_response_len, s.eval_top_p or s.rollout_top_p
        top_k = s.rollout_top_k if s.eval_top_k is None else s.eval_top_k
        sampling = Sampling(length, temperature, top_p, top_k, self.stop_token_ids)
        # Keys left by an evaluation could round differently, and a resumed run would then not repeat an unbroken one.
        sampling = replace(sampling, cache_salt="evaluation")
        if not s.drivers:
            return SingleTurn(generate, self.format, sampling, size, seed)
        return self._turns(s, generate, sessions, sampling, size, seed, asyncio.Semaphore(s.episode_concurrency))

    def _turns(
        self,
        s: Settings,
        generate: Generate,
        sessions: AgentSessions | None,
        sampling: Sampling,
        size: int,
        seed: int,
        room: asyncio.Semaphore,
    ) -> Episodes:
        encoder = PromptEncoder(self.tokenizer, self._as_read(s), self.context, self.processor)
        play, vocabulary = episode_fn(s, sessions), self.config.get_text_config().vocab_size
        return MultiTurn(s, play, generate, encoder, sampling, self.context, vocabulary, size, seed, room)


@contextlib.contextmanager
def naming(name: str, held_out: bool, settings: Settings) -> Iterator[None]:
    """Puts the name of a source or a held-out set before an error about it."""
    try:
        yield
    except UsageError as error:
        if name and settings.has_entries:
            error.args = (f"the {'held-out set' if held_out else 'source'} {name}: {error}",)
        raise
