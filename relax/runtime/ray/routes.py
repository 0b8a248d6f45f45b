"""The routes of a run on a cluster. Serve takes their requests, and the controller, which has the state, answers."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

from relax.config.judge import JudgeSampling
from relax.data.cells import chat_message
from relax.errors import BadRow, RelaxError, UsageError
from relax.runtime.routes import MAX_BODY_BYTES, MAX_TEXT_BODY_BYTES, agent_routes, read_json, require_token
from relax.runtime.scaling import request_engines
from relax.sample import Messages


def _messages(body: Any) -> Messages:
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list) or not body["messages"]:
        raise UsageError('The body must be an object with "messages", a list of at least one chat message.')
    try:
        return [chat_message(message) for message in body["messages"]]
    except BadRow as problem:
        raise UsageError(f"messages: {problem}.") from None


def _failure(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"error": str(error)}, 400 if isinstance(error, UsageError | ValueError) else 503)


def cluster_routes(runtime: Any, run_dir: Path, token: str | None) -> FastAPI:
    """`runtime` is the RayRuntime. `token` is None only on a cluster whose owner switched auth off."""

    async def authorize(request: Request) -> None:
        if token is not None:
            require_token(request, token, "Send the cluster's token as `Authorization: Bearer TOKEN`.")

    async def ask(role: str, item: Any, options: Any) -> Any:
        if role not in runtime.reward_models.actors:
            raise HTTPException(404, f"This run has no role {role}.")
        return (await runtime.reward_models.call(role, [item], options))[0]

    routes = APIRouter(dependencies=[Depends(authorize)])

    @routes.get("/status")
    async def status() -> Any:
        return runtime.trainers.status

    @routes.get("/engines")
    async def engines() -> Any:
        return {"engines": await runtime.engines.describe()}

    @routes.post("/engines")
    async def scale(request: Request) -> Any:
        body = await read_json(request, MAX_BODY_BYTES)
        request_engines(run_dir, count := body.get("count") if isinstance(body, dict) else None)
        return {"requested": count}

    @routes.post("/genrm/generate")
    async def generate(request: Request) -> Any:
        body = await read_json(request, MAX_TEXT_BODY_BYTES)
        messages, sampling = _messages(body), body.get("sampling_params") or {}
        if not isinstance(sampling, dict):
            raise UsageError("sampling_params must be an object.")
        JudgeSampling.of(sampling)
        if (reply := await ask("genrm", messages, sampling)).failure:
            raise UsageError(f"The judge {reply.failure}.")
        return {"response": reply.text}

    @routes.post("/score")
    async def score(request: Request) -> Any:
        *prompt, last = _messages(await read_json(request, MAX_TEXT_BODY_BYTES))
        if not prompt or last["role"] != "assistant":
            raise UsageError("messages must be a prompt, and then the assistant's response.")
        if isinstance(score := await ask("reward_model", (prompt, last["content"]), None), str):
            raise UsageError(f"The reward model {score}.")
        return {"score": score}

    app = agent_routes(runtime.sessions)
    app.include_router(routes)
    for kind in (RelaxError, ValueError):
        app.add_exception_handler(kind, _failure)
    return app
