"""The controller's HTTP server, and the OpenAI route through which agents reach the policy."""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response
from pydantic_core import from_json

from relax.rollout.openai_api import MODEL, AgentSessions, as_events, episode_key, refusal

MAX_BODY_BYTES = 1 << 16
MAX_TEXT_BODY_BYTES = 1 << 23
"""For a conversation: about two million tokens."""


def require_token(request: Request, token: str | None, message: str) -> None:
    offered = request.headers.get("authorization", "").encode()
    if not (token and hmac.compare_digest(offered, f"Bearer {token}".encode())):
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The body is over {limit} bytes.")
    return bytes(body)


async def read_json(request: Request, limit: int) -> Any:
    body = await read_body(request, limit)
    try:
        return from_json(body, allow_inf_nan=False) if body else None
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}.") from None


async def error_response(request: Request, error: Any) -> Response:
    """An agent's client expects OpenAI's form of an error."""
    body = refusal(error.status_code, error.detail)[1] if "/episodes/" in request.url.path else {"error": error.detail}
    return JSONResponse(body, error.status_code, error.headers)


def agent_routes(sessions: AgentSessions) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((HTTPException, 404, 405), error_response))

    def authorize(request: Request, episode: str) -> None:
        require_token(request, episode_key(sessions.secret, episode), "Send this episode's own API key.")

    @app.get("/episodes/{episode}/v1/models")
    async def models(request: Request, episode: str) -> Any:
        authorize(request, episode)
        return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "relax"}]}

    @app.post("/episodes/{episode}/v1/chat/completions")
    async def chat_completions(request: Request, episode: str) -> Response:
        authorize(request, episode)
        body = await read_json(request, MAX_TEXT_BODY_BYTES)
        status, result = await sessions.answer(episode, body)
        if status == 200 and body.get("stream"):
            usage = isinstance(options := body.get("stream_options"), dict) and bool(options.get("include_usage"))
            return Response(as_events(result, usage), media_type="text/event-stream")
        return JSONResponse(result, status)

    return app


@contextlib.asynccontextmanager
async def serving(app: FastAPI) -> AsyncIterator[str]:
    """Serves the app on a loopback port, on the running event loop. Gives its URL."""
    config = uvicorn.Config(app, log_config=None, log_level="error", lifespan="off", timeout_graceful_shutdown=1)
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        server = uvicorn.Server(config)
        task = asyncio.create_task(server._serve([listener]))  # `serve` would take over Ctrl-C.
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task
