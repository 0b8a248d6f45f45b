"""The model's tokenizer and limits, and the data as that model will see it."""

from dataclasses import dataclass
from typing import Any

from relax.backends import models
from relax.backends.protocols import Sampling
from relax.config.settings import Settings
from relax.data.prompts import PromptSet
from relax.errors import UsageError
from relax.rollout.episodes import Episodes, Generate, seed_of

UNLIMITED = 1 << 30


class NoModel(UsageError):
    """The model's config cannot be found."""


@dataclass(frozen=True)
class Task:
    settings: Settings
    config: Any
    tokenizer: Any
    stop_token_ids: tuple[int, ...]

    @classmethod
    def of(cls, settings: Settings) -> "Task":
        if not settings.hf_checkpoint:
            raise NoModel("no model is set. Give a Hugging Face name or folder as --hf-checkpoint.")
        try:
            models.model_folder(settings.hf_checkpoint, weights=False)
        except UsageError as error:
            raise NoModel(str(error)) from None
        config = models.load_config(settings.hf_checkpoint, settings.trust_remote_code)
        models.refuse_unless_causal(config, settings.hf_checkpoint)
        tokenizer = models.load_tokenizer(settings.hf_checkpoint, settings.trust_remote_code)
        stops = models.stop_token_ids(settings.hf_checkpoint, tokenizer) | set(settings.rollout_stop_token_ids)
        return cls(settings, config, tokenizer, tuple(sorted(stops)))

    @property
    def eval_response_len(self) -> int:
        return self.settings.eval_max_response_len or self.settings.rollout_max_response_len

    def _prompts(self, source: str, settings: Settings, response_flag: str, response: int) -> PromptSet:
        context, asked = models.context_length(self.config) or UNLIMITED, self.settings.rollout_max_prompt_len
        if (asked or 1) + response > context:
            prompt = f"--rollout-max-prompt-len {asked}" if asked else "a prompt"
            raise UsageError(
                f"{prompt} plus {response_flag} {response} is longer than the model's context, {context} tokens."
            )
        return PromptSet(source, settings, self.tokenizer, asked or context - response)

    def training_prompts(self) -> PromptSet:
        if not self.settings.prompt_data:
            raise UsageError("no data is set. Give a file of prompts as --prompt-data.")
        s = self.settings
        return self._prompts(s.prompt_data, s, "--rollout-max-response-len", s.rollout_max_response_len)

    def held_out_prompts(self) -> dict[str, PromptSet]:
        s, length = self.settings.for_evaluation(), self.eval_response_len
        return {
            name: self._prompts(path, s, "--eval-max-response-len", length) for name, path in s.eval_prompt_data.items()
        }

    def training_episodes(self, generate: Generate) -> Episodes:
        s = self.settings
        sampling = Sampling(
            s.rollout_max_response_len, s.rollout_temperature, s.rollout_top_p, s.rollout_top_k, self.stop_token_ids
        )
        return Episodes(generate, self.tokenizer, sampling, s.n_samples_per_prompt, s.seed)

    def held_out_episodes(self, generate: Generate) -> Episodes:
        s = self.settings
        temperature = s.eval_temperature
        if temperature is None:
            temperature = s.rollout_temperature if s.n_samples_per_eval_prompt > 1 else 0.0
        top_p = s.eval_top_p or s.rollout_top_p
        sampling = Sampling(self.eval_response_len, temperature, top_p, s.rollout_top_k, self.stop_token_ids)
        return Episodes(generate, self.tokenizer, sampling, s.n_samples_per_eval_prompt, seed_of(s.seed, "eval"))
