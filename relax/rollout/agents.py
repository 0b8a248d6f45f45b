"""The episode of --agent and --agent-command: the user's code talks to the policy as it would to OpenAI."""

import asyncio
import contextlib
import functools
import inspect
import json
import os
import shlex
import signal
import ssl
from collections.abc import Mapping
from typing import Any

from relax.algorithms.parts import parameters
from relax.importing import import_for
from relax.masking import is_secret, masked
from relax.process import without_proxy
from relax.rewards.results import Fault, outcome_of, was_killed
from relax.rollout.openai_api import MODEL, AgentSessions
from relax.rollout.turns import Episode
from relax.tasks import call_user_fn

OFFERED = ("client", "base_url", "api_key", "model", "prompt", "messages", "sample", "args")
OWN_SERVICES = (
    "GENRM_",
    "SGLANG_",
    "WANDB_",
    "COMET_",
    "CLEARML_",
    "MLFLOW_",
    "HF_",
    "HUGGING_FACE_",
    "RAY_",
    "RELAX_",
)


async def play_agent(sessions: AgentSessions, episode: Episode) -> None:
    run = _run_function if episode.settings.agent else _run_command
    with sessions.serving(episode.transcript) as (url, key):
        try:
            result = await run(episode, url, key)
        except Exception:
            if not episode.transcript.at_limit:  # At a limit, the exception is just the refused turn.
                raise
            episode.sample.environment_reward, result = 0.0, None
    if isinstance(result, Mapping) and "reward" in result:
        if isinstance(reward := outcome_of(result["reward"], None), Fault):
            raise reward
        episode.sample.environment_reward = reward.value
    if isinstance(response := result.get("response") if isinstance(result, Mapping) else result, str):
        # An agent that hands the model's answer on leaves the response whole, with its reasoning.
        if response.strip() != (episode.sample.answer or "").strip():
            episode.sample.response = response
        episode.sample.answer = response


@functools.cache
def _no_certificates() -> ssl.SSLContext:
    """Each new client would load all CA certificates, which takes longer than a turn. The route is plain HTTP."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


async def _run_function(episode: Episode, url: str, key: str) -> Any:
    agent, settings = import_for("--agent", episode.settings.agent or ""), episode.settings
    values = [None, url, key, MODEL, episode.sample.prompt, episode.opening(), episode.sample, settings]
    given = {name: value for name, value in zip(OFFERED, values, strict=True) if name in parameters(agent)}
    if "client" not in given:
        return await call_user_fn(agent, **given)
    import openai

    kinds = (openai.OpenAI, openai.DefaultHttpxClient)
    if inspect.iscoroutinefunction(agent):
        kinds = (openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient)
    http = kinds[1](verify=_no_certificates(), trust_env=False)
    client = kinds[0](base_url=url, api_key=key, timeout=settings.episode_timeout, http_client=http)
    try:
        return await call_user_fn(agent, **given | {"client": client})
    finally:
        await call_user_fn(client.close)


def _is_the_runs_own(variable: str) -> bool:
    return variable.startswith("RAY_AUTH") or (variable.startswith(OWN_SERVICES) and is_secret(variable))


async def _run_command(episode: Episode, url: str, key: str) -> Any:
    """The command is not given the label. Its last line of output, if that is a JSON object, is its result."""
    metadata = episode.sample.metadata
    if episode.prompt.has_extra_info:  # verl keeps the answer there.
        metadata = {name: value for name, value in metadata.items() if name == "data_source"}
    row = {"prompt": episode.sample.prompt, "messages": episode.opening(), "metadata": metadata}
    withheld = {name for name in os.environ if _is_the_runs_own(name)} - set(episode.settings.agent_env)
    variables = {name: value for name, value in os.environ.items() if name not in withheld}
    variables |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": key, **without_proxy()}
    pipe, words = asyncio.subprocess.PIPE, shlex.split(episode.settings.agent_command or "")
    process = await asyncio.create_subprocess_exec(
        *words, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, start_new_session=True
    )
    try:
        out, errors = (text.decode(errors="replace") for text in await process.communicate(json.dumps(row).encode()))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
    if process.returncode:
        reason, detail = f"had an agent that ended with status {process.returncode}", masked(errors)[-4000:]
        raise Fault(reason, detail.replace(key, "[hidden]"), outside=was_killed(process.returncode))
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(result := json.loads(out.strip().rpartition("\n")[2]), dict) and result.keys() & {
            "response",
            "reward",
        }:
            return result
    return out.strip() or None
