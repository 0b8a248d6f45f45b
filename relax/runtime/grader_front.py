"""The Serve deployment in front of the judge's engines, or of the reward model's replicas."""

import itertools
from typing import Any

from relax.config.judge import JudgeSampling
from relax.data.cells import chat_message
from relax.errors import BadRow, RelaxError, UsageError
from relax.runtime.failures import explain
from relax.runtime.routes import MAX_TEXT_BODY_BYTES, Routes
from relax.sample import Messages
from relax.tasks import all_of

TITLES = {"genrm": "judge", "reward_model": "reward model"}


def _messages(body: Any) -> Messages:
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list) or not body["messages"]:
        raise UsageError('The body must be an object with "messages", a list of at least one chat message.')
    try:
        return [chat_message(message) for message in body["messages"]]
    except BadRow as problem:
        raise UsageError(f"messages: {problem}.") from None


class GraderFront:
    def __init__(self, protected: bool, role: str) -> None:
        self._role, self._turns = role, itertools.count()
        self._actors: list[Any] = []
        route = {("POST", "/genrm/generate"): self._generate} if role == "genrm" else {("POST", "/score"): self._score}
        self._routes = Routes(protected, dict(route), MAX_TEXT_BODY_BYTES)

    async def work(self, actors: list[Any], items: list[Any], options: Any) -> Any:
        """Every call names the actors, so a replica that Serve has restarted needs no other word."""
        self._actors, turn, size = actors, next(self._turns), max(1, -(-len(items) // len(actors)))
        shares = [items[start : start + size] for start in range(0, len(items), size)]
        try:
            calls = [actors[(turn + n) % len(actors)].work.remote(share, options) for n, share in enumerate(shares)]
            return [result for results in await all_of(*calls) for result in results]
        except Exception as error:  # Raised, an actor's death would pass for this replica's.
            return RelaxError(f"the {TITLES[self._role]} is down: {explain(error)}")

    async def _one(self, item: Any, options: Any) -> Any:
        if not self._actors:
            raise RelaxError(f"The {TITLES[self._role]} is still starting.")
        if isinstance(results := await self.work(self._actors, [item], options), RelaxError):
            raise results
        return results[0]

    async def _generate(self, body: Any) -> dict[str, Any]:
        messages, sampling = _messages(body), body.get("sampling_params") or {}
        if not isinstance(sampling, dict):
            raise UsageError("sampling_params must be an object.")
        JudgeSampling.of(sampling)
        if (reply := await self._one(messages, sampling)).failure:
            raise UsageError(f"The judge {reply.failure}.")
        return {"response": reply.text}

    async def _score(self, body: Any) -> dict[str, Any]:
        *prompt, last = _messages(body)
        if not prompt or last["role"] != "assistant":
            raise UsageError("messages must be a prompt, and then the assistant's response.")
        if isinstance(score := await self._one((prompt, last["content"]), None), str):
            raise UsageError(f"The reward model {score}.")
        return {"score": score}

    async def __call__(self, request: Any) -> Any:
        return await self._routes(request)
