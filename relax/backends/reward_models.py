"""The models that score responses, each in a role of its own: the judge and the reward model."""

import asyncio
from typing import Any, Protocol

from relax.backends import models
from relax.backends.devices import peak_memory_gb
from relax.backends.factory import make_engine
from relax.backends.protocols import Request, Sampling
from relax.config.data import DataSettings
from relax.config.judge import JudgeSampling
from relax.config.settings import Settings
from relax.data.encoding import PromptEncoder
from relax.data.examples import to_score
from relax.errors import BadRow, UsageError
from relax.rewards.judge.verdicts import Reply
from relax.sample import Messages, Trajectory


class RewardModel(Protocol):
    async def work(self, items: list[Any], options: Any) -> list[Any]: ...

    async def close(self) -> None: ...


class JudgeModel:
    def __init__(self, settings: Settings, num_gpus: int) -> None:
        own = settings.for_judge()
        self._given, self._seeds = settings.genrm_sampling_config, iter(range(settings.seed, 1 << 62))
        self._tokenizer = models.load_tokenizer(own.hf_checkpoint, own.trust_remote_code)
        self._stops = tuple(sorted(models.stop_token_ids(own.hf_checkpoint, self._tokenizer)))
        context = models.context_length(models.load_config(own.hf_checkpoint, own.trust_remote_code))
        self._context = min(
            context, int(own.sglang_args.get("context-length", [context])[0]) - 8 * (own.rollout_backend == "sglang")
        )
        self._engine = make_engine(own, num_gpus, updated=False)

    async def work(self, items: list[Messages], options: tuple[str, ...] | dict[str, Any]) -> list[Reply]:
        """`options` are the verdicts whose log-probs are wanted, if any; or changes to the sampling."""
        verdicts = options if isinstance(options, tuple) else ()
        config = JudgeSampling.of(self._given | (options if isinstance(options, dict) else {}))
        # A reasoning model must be told that its first token is the verdict.
        variables = ({"enable_thinking": False} if verdicts else {}) | config.chat_template_kwargs
        encoder = PromptEncoder(self._tokenizer, DataSettings(apply_chat_template_kwargs=variables), self._context)
        watched = tuple(self._tokenizer.encode(verdict, add_special_tokens=False)[-1] for verdict in verdicts)
        prepared = [self._request(encoder, messages, config, watched) for messages in items]
        answers = iter(await self._engine.generate([each for each in prepared if isinstance(each, Request)]))
        replies = []
        for each in prepared:
            if isinstance(each, Request):
                (completion,) = next(answers)
                stopped = completion.finish == "stop"
                text = self._tokenizer.decode(completion.tokens[: len(completion.tokens) - stopped].tolist())
                if not isinstance(options, dict):  # Only a verdict is wanted, so the reasoning is dropped.
                    text = encoder.format.split(text, *encoder.format.reasoning_after_tokens(each.tokens))[1]
                each = Reply(text, not stopped, dict(zip(verdicts, completion.watched, strict=False)))
            replies.append(each)
        return replies

    def _request(
        self, encoder: PromptEncoder, messages: Messages, config: JudgeSampling, watched: tuple[int, ...]
    ) -> Request | Reply:
        try:
            tokens = encoder.encode(
                [message | {"content": encoder.defused(message["content"])} for message in messages]
            )
        except BadRow as problem:
            return Reply(failure=f"could not be asked: {problem}")
        if len(tokens) >= self._context:
            return Reply(failure=f"was asked about more text than fits in the judge's context, {self._context} tokens")
        most = min(config.max_response_len, self._context - len(tokens))
        sampling = Sampling(most, config.temperature, config.top_p, config.top_k, self._stops)
        return Request(
            tokens, [next(self._seeds)], Sampling(1, 0.0, watched_token_ids=watched) if watched else sampling
        )

    async def close(self) -> None:
        await self._engine.close()


class ScoreModel:
    def __init__(self, settings: Settings, num_gpus: int) -> None:
        from relax.backends.torch.reward_model import ScoreHeadModel

        name = settings.reward_model or ""
        tokenizer = models.load_tokenizer(name, settings.trust_remote_code)
        self._config = models.load_config(name, settings.trust_remote_code)
        self._context = models.context_length(self._config)
        self._encoder = PromptEncoder(tokenizer, settings if tokenizer.chat_template else DataSettings(), self._context)
        self._model, self._one_at_a_time = ScoreHeadModel(settings, num_gpus), asyncio.Lock()

    async def work(self, items: list[tuple[Any, Any]], options: None) -> list[float | str]:
        """For each prompt and response, returns its score or the reason why there is none."""
        async with self._one_at_a_time:
            return await asyncio.to_thread(self._scores, items)

    def _scores(self, items: list[tuple[Any, Any]]) -> list[float | str]:
        prepared = [self._encoded(*item) for item in items]
        scores = iter(self._model.scores([each for each in prepared if isinstance(each, Trajectory)]))
        return [each if isinstance(each, str) else next(scores) for each in prepared]

    def _encoded(self, prompt: Any, response: str) -> Trajectory | str:
        try:
            trajectory = to_score(self._encoder, prompt, self._encoder.defused(response), self._config.pad_token_id)
        except BadRow as problem:
            return f"could not be asked: {problem}"
        too_long = trajectory.targets[0] > self._context
        return f"was given more text than fits in its context, {self._context} tokens" if too_long else trajectory

    async def close(self) -> None:
        pass


def load_reward_model(role: str, settings: Settings, num_gpus: int) -> RewardModel:
    return JudgeModel(settings, num_gpus) if role == "genrm" else ScoreModel(settings, num_gpus)


def check_reward_models(settings: Settings) -> None:
    """Reads only configs and tokenizers."""
    for role in settings.served_roles:
        name = (settings.genrm_model_path if role == "genrm" else settings.reward_model) or ""
        flag = "--genrm-model-path" if role == "genrm" else "--reward-model"
        try:
            config = models.load_config(name, settings.trust_remote_code)
            (models.refuse_unless_causal if role == "genrm" else models.refuse_unless_scorer)(config, name)
            tokenizer = models.load_tokenizer(name, settings.trust_remote_code)
        except UsageError as error:
            raise UsageError(f"{flag}: {error}") from None
        if role == "genrm" and not tokenizer.chat_template:
            raise UsageError(f"{flag}: {name} has no chat template. A judge must be an instruct model.")
        if role == "reward_model" and not models.has_score_head(config):
            raise UsageError(f"{flag}: {name} has no score head. Train one with --algorithm reward, and export it.")


class LocalRewardModels:
    """Runs the models of the given roles in this process. `gpus` gives each role's number of GPUs."""

    def __init__(self, settings: Settings, gpus: dict[str, int]) -> None:
        self._settings, self._gpus = settings, gpus
        self._models: dict[str, RewardModel] = {}

    def load(self) -> None:
        for role, gpus in self._gpus.items():
            self._models[role] = load_reward_model(role, self._settings, gpus)

    async def call(self, role: str, items: list[Any], options: Any) -> list[Any]:
        return await self._models[role].work(items, options)

    async def peak_memory_gb(self) -> dict[str, float]:
        return dict.fromkeys(self._models, peak_memory_gb())

    async def close(self) -> None:
        for model in self._models.values():
            await model.close()
