"""A judge behind an OpenAI-compatible URL."""

import math
import os
import re
from typing import Any
from urllib.parse import urlsplit

from relax.config.rewards import RewardSettings
from relax.errors import RelaxError
from relax.rewards.http import BadRequest, JsonClient, Unreachable
from relax.rewards.judge.verdicts import Reply
from relax.rewards.results import Fault
from relax.sample import Messages
from relax.tasks import task_group

KEY_VARIABLE = "GENRM_API_KEY"
TOP_LOG_PROBS = 20
"""The most that OpenAI's API gives."""
ROUTE = "/chat/completions"


class RemoteJudge:
    def __init__(self, s: RewardSettings) -> None:
        self._settings, parts = s, urlsplit(s.genrm_url or "")
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(ROUTE) + ROUTE).geturl()
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._client = JsonClient(url, s.genrm_timeout, "--genrm-timeout", s.rm_retries, s.rm_concurrency, key)
        self._model, self._refused = s.genrm_model_path, set[str]()

    async def ask(self, conversations: list[Messages], verdicts: tuple[str, ...]) -> list[Reply]:
        replies: list[Reply | None] = [None] * len(conversations)

        async def ask_one(index: int) -> None:
            try:
                replies[index] = await self._ask(conversations[index], verdicts)
            except Unreachable as fault:
                if not any(reply and not reply.failure for reply in replies):
                    raise RelaxError(f"the judge is down: its server {fault.reason}.") from None
                replies[index] = Reply(failure=fault.reason)
            except Fault as fault:
                replies[index] = Reply(failure=fault.reason)

        async with task_group() as group:
            for index in range(len(conversations)):
                group.create_task(ask_one(index))
        return [reply for reply in replies if reply]

    def _options(self, verdicts: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options that the user or the verdict mode requires, and our defaults, which a server may refuse."""
        sampling = self._settings.judge_sampling
        given = {name: getattr(sampling, name) for name in sampling.model_fields_set - {"max_response_len"}}
        limit = "max_tokens" if "max_completion_tokens" in self._refused else "max_completion_tokens"
        ours: dict[str, Any] = {"temperature": 0.0, limit: sampling.max_response_len}
        if verdicts:  # A reasoning model must be told that its first token is the verdict.
            variables = {"enable_thinking": False} | sampling.chat_template_kwargs
            ours |= {limit: 1, "chat_template_kwargs": variables}
            given |= {"temperature": 1, "logprobs": True, "top_logprobs": TOP_LOG_PROBS}
            given |= {"chat_template_kwargs": variables} if sampling.chat_template_kwargs else {}
        given = {name: value for name, value in given.items() if not (name == "top_k" and value <= 0)}
        return given, {name: value for name, value in ours.items() if name not in {*self._refused, *given}}

    async def _post(self, messages: Messages, verdicts: tuple[str, ...]) -> Any:
        """Retries without a refused default. OpenAI refuses unknown options, and a reasoning model's temperature."""
        while True:
            given, ours = self._options(verdicts)
            try:
                return await self._client.post({"model": self._model, "messages": messages} | ours | given)
            except BadRequest as refusal:
                unsupported = re.search("support|unrecogni|unknown|permitted", refusal.detail, re.IGNORECASE)
                if not unsupported or not (named := {name for name in ours if name in refusal.detail}):
                    raise
                self._refused |= named

    async def _ask(self, messages: Messages, verdicts: tuple[str, ...]) -> Reply:
        answer = await self._post(messages, verdicts)
        try:
            choice = answer["choices"][0]
            likeliest = choice["logprobs"]["content"][0]["top_logprobs"] if verdicts else []
            chances = {
                name: sum(
                    math.exp(each["logprob"]) for each in likeliest if each["token"].strip().lower() == name.lower()
                )
                for name in verdicts
            }
            log_probs = {name: math.log(chance) for name, chance in chances.items() if chance > 0}
            return Reply(str(choice["message"]["content"] or ""), choice.get("finish_reason") == "length", log_probs)
        except (TypeError, KeyError, IndexError, AttributeError, OverflowError):
            raise self._client.fault(
                f"did not answer with a chat completion{' and log-probs' * bool(verdicts)}"
            ) from None
