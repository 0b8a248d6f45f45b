"""Scores responses: by rules, by the user's functions, and by models."""

from typing import Any

from relax.config.rewards import RULE_REWARDS, RewardSettings
from relax.errors import UsageError, suggestion
from relax.labels import in_digits
from relax.rewards.functions import load_reward
from relax.rewards.results import Fault
from relax.sample import Sample

__all__ = ["score"]


def score(rm_type: str, response: str, label: Any) -> float:
    """The reward that a built-in rule gives a response. It runs in this process, without the time limit of a run."""
    if rm_type not in RULE_REWARDS:
        known = f"There are: {', '.join(RULE_REWARDS)}."
        raise UsageError(f"{rm_type!r} is not a rule reward.{suggestion(str(rm_type), RULE_REWARDS)} {known}")
    reward, samples = load_reward(rm_type, RewardSettings()), [Sample(response=response, label=in_digits(label))]
    (outcome,) = reward.outcomes(reward.call(samples), samples)
    if isinstance(outcome, Fault):
        raise outcome
    return outcome.value
