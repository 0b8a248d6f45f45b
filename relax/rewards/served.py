"""The rewards that a model gives, wherever that model runs."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from relax.config.settings import Settings
from relax.rewards.judge.judge import Judge, answer_of
from relax.rewards.results import Fault, Outcome, outcome_of
from relax.rewards.runner import Served
from relax.sample import Sample

CallModel: TypeAlias = Callable[[str, list[Any], Any], Awaitable[list[Any]]]
"""Gives a role's model some items and its options, for one result each."""


def make_judge(settings: Settings, call_model: CallModel) -> Judge:
    if not settings.genrm_url:
        return Judge(settings, partial(call_model, "genrm"))
    from relax.rewards.judge.remote import RemoteJudge

    return Judge(settings, RemoteJudge(settings).ask)


def served_rewards(settings: Settings, call_model: CallModel) -> Served:
    async def reward_model(samples: list[Sample]) -> list[Outcome]:
        results = await call_model("reward_model", [(sample.prompt, answer_of(sample)) for sample in samples], None)
        return [Fault(result) if isinstance(result, str) else outcome_of(result, None) for result in results]

    judge = make_judge(settings, call_model)
    return {"reward_model": reward_model, "genrm": judge.score, "dapo-genrm": judge.against_the_label}
