"""The Serve deployment in front of the engines, and the controller's calls to it."""

import asyncio
import heapq
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import ray
from fastapi import HTTPException, Response
from ray.exceptions import RayError

from relax.backends.protocols import Completion, Request
from relax.backends.stragglers import Stragglers
from relax.errors import RelaxError
from relax.runtime.ray.failures import explain
from relax.runtime.ray.registry import Registry
from relax.runtime.routes import MAX_TEXT_BODY_BYTES, error_response, read_body

ATTEMPTS = 8


class Share(NamedTuple):
    """The requests of one call that went to one engine."""

    engine: str
    positions: list[int]
    answer: Any
    """The engine's fault as text, or an object reference, so that the completions do not pass through the router."""


def _cost(request: Request) -> int:
    return len(request.tokens) + len(request.seeds) * request.sampling.max_new_tokens


class Router:
    """Sends each group to the least loaded engine. Every call names the engines, so Serve may restart it at will."""

    def __init__(self, controller_url: str) -> None:
        self._controller_url = controller_url
        self._load: Counter[str] = Counter()
        self._known: tuple[Any, dict[str, Any]] = None, {}

    async def generate(self, requests: Sequence[Request], handles: list[Any]) -> list[Share]:
        """`handles` holds `Registry.handles()`, in a list so that Ray does not fetch it for every call."""
        if self._known[0] != handles[0]:
            self._known = handles[0], await handles[0]
        actors, assigned = self._known[1], dict[str, list[int]]()
        loads = sorted((self._load[name], order, name) for order, name in enumerate(actors))
        for position, request in enumerate(requests):
            load, order, name = loads[0]
            heapq.heapreplace(loads, (load + _cost(request), order, name))
            assigned.setdefault(name, []).append(position)
        calls = []
        for name, positions in assigned.items():
            share = [requests[position] for position in positions]
            self._load[name] += (cost := sum(map(_cost, share)))
            calls.append(asyncio.create_task(self._ask(actors[name], share)))
            calls[-1].add_done_callback(partial(self._unload, name, cost))
        return list(map(Share, assigned, assigned.values(), await asyncio.gather(*calls)))

    def _unload(self, name: str, cost: int, _: object) -> None:
        self._load[name] -= cost

    async def _ask(self, actor: Any, requests: list[Request]) -> Any:
        call = actor.generate.remote(requests)
        try:
            return await call
        except RayError as error:
            return explain(error)
        except asyncio.CancelledError:
            ray.cancel(call)
            raise

    async def loads(self) -> Counter[str]:
        """For each engine, the prompt tokens plus the most new tokens of its open requests."""
        return self._load

    async def __call__(self, request: Any) -> Response:
        """Passes an HTTP request on to the controller, which checks its token."""
        try:
            body = await read_body(request, MAX_TEXT_BODY_BYTES)
        except HTTPException as error:
            return await error_response(request, error)
        url = self._controller_url + request.url.path.removeprefix(request.scope.get("root_path", ""))
        headers = {"Authorization": request.headers.get("authorization", "")}
        async with aiohttp.request(
            request.method, url, headers=headers, data=body, allow_redirects=False, timeout=aiohttp.ClientTimeout()
        ) as answer:
            kept = {
                name: answer.headers[name] for name in ("Content-Type", "WWW-Authenticate") if name in answer.headers
            }
            return Response(await answer.read(), answer.status, kept)


async def generate(
    call_router: Callable[..., Awaitable[Any]], registry: Registry, stragglers: Stragglers, requests: Sequence[Request]
) -> list[list[Completion]]:
    """Sends requests again if their engine fails, the router dies, or an answer is lost with its node."""
    groups: dict[int, list[Completion]] = {}
    losses = 0
    while pending := [position for position in range(len(requests)) if position not in groups]:
        try:
            sent, handles, began = [requests[p] for p in pending], await registry.handles(), time.perf_counter()
            shares = await call_router("generate", sent, [handles])
            for share in shares:
                if isinstance(share.answer, str) and share.engine in registry.members:
                    registry.members[share.engine].fail(share.answer)
            shares = [share for share in shares if not isinstance(share.answer, str)]
            for share, answer in zip(shares, await asyncio.gather(*(s.answer for s in shares)), strict=True):
                groups.update(zip((pending[p] for p in share.positions), answer, strict=True))
                if member := registry.members.get(share.engine):
                    stragglers.note_call(member.slot, began, [sent[p] for p in share.positions], answer)
        except RayError as error:
            if (losses := losses + 1) == ATTEMPTS:
                raise RelaxError(f"the engines' answers keep being lost: {explain(error)}") from None
            await asyncio.sleep(losses - 1)
    return [groups[position] for position in range(len(requests))]
