"""What every HTTP route of a run shares: the token, and limits on a request."""

import hmac
import json
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from relax.errors import UsageError
from relax.jobs.auth import find_token

MAX_BODY_BYTES = 1 << 16

Handler = Callable[[Any], Awaitable[Any]]
"""From the request's JSON body, or None, to the answer's."""


class Routes:
    """Serve itself checks no token. `protected` is false only on a cluster whose owner switched auth off."""

    def __init__(self, protected: bool, handlers: dict[tuple[str, str], Handler]) -> None:
        self._protected, self._token, self._handlers = protected, find_token(), handlers

    async def __call__(self, request: Request) -> Response:
        offered = request.headers.get("authorization", "").encode()
        if self._protected and not (self._token and hmac.compare_digest(offered, f"Bearer {self._token}".encode())):
            message = "Send the cluster's token as `Authorization: Bearer TOKEN`."
            return JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})
        handler = self._handlers.get((request.method, request.url.path.removeprefix(request.scope["root_path"])))
        if not handler:
            return JSONResponse({"error": f"The routes are: {', '.join(map(' '.join, self._handlers))}."}, 404)
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return JSONResponse({"error": f"The body is over {MAX_BODY_BYTES} bytes."}, 413)
        try:
            return JSONResponse(await handler(json.loads(body) if body else None))
        except (UsageError, ValueError, RecursionError) as error:
            return JSONResponse({"error": str(error)}, 400)
