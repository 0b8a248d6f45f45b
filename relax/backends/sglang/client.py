"""HTTP calls to an SGLang server."""

import asyncio
import json
import os
from typing import Any

import aiohttp

from relax.backends.sglang.server import Server
from relax.backends.sync.transport import DEADLINE_SECONDS
from relax.errors import RelaxError, UsageError

KEY_VARIABLE = "SGLANG_API_KEY"


class UnreachableError(RelaxError):
    pass


class RefusedError(RelaxError):
    """The server answered, with a failure."""


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url.rstrip("/")
        self._key = key

    async def get(self, path: str, timeout: float = DEADLINE_SECONDS) -> Any:
        return await self._call("GET", path, None, timeout)

    async def post(self, path: str, timeout: float | None = DEADLINE_SECONDS, **body: Any) -> Any:
        return await self._call("POST", path, body, timeout)

    async def _call(self, method: str, path: str, body: Any, timeout: float | None) -> Any:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=60)
        try:
            # Each call opens a connection: the server closes idle ones, and a POST that then fails cannot be retried.
            async with aiohttp.request(
                method, self.url + path, json=body, headers=headers, timeout=limits, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or "it timed out"
            message = f"The SGLang server at {self.url} did not answer {path}: {reason}"
            raise UnreachableError(message) from None
        if response.status == 403:
            raise UsageError(
                f"The SGLang server at {self.url} forbids {path}. Start it with --admin-api-key, and set "
                f"{KEY_VARIABLE} to that key on every node."
            )
        if response.status == 401:
            raise UsageError(f"The SGLang server at {self.url} refused our key. Set {KEY_VARIABLE} on every node.")
        if response.status != 200:
            text = content.decode(errors="replace")
            text = text.replace(self._key, "[key]") if self._key else text
            raise RefusedError(f"The SGLang server at {self.url} answered {path} with {response.status}: {text[:1000]}")
        return json.loads(content) if response.content_type == "application/json" else None


def attached_client(url: str) -> Client:
    """The client of a server that is not ours, with the user's key."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} holds characters that cannot be sent in a header.")
    return Client(url, key)


class OwnClient(Client):
    """The client of a server that we started. If the connection is lost, it reports the server's last output."""

    def __init__(self, server: Server) -> None:
        super().__init__(server.url, server.key)
        self._server = server

    async def _call(self, method: str, path: str, body: Any, timeout: float | None) -> Any:
        try:
            return await super()._call(method, path, body, timeout)
        except UnreachableError:
            await asyncio.to_thread(self._server.raise_if_dead, "while serving", 2)
            raise
