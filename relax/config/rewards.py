"""Which reward scores the responses, and what it may cost."""

import re
from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from relax.config.judge import JudgeSettings
from relax.config.sandbox import SandboxSettings
from relax.config.section import Location, flag
from relax.config.urls import checked_url, without_secrets
from relax.errors import suggestion

REWARD_CHOICE = ("rm_type", "custom_rm_path", "rm_weights", "eval_rm_type")
"""The settings that make up "the reward". One chosen on the command line replaces all of these in the YAML file."""

LABEL_REWARDS = ("exact", "f1", "math", "dapo", "deepscaler", "openr1mm", "choice", "code")
RULE_REWARDS = (*LABEL_REWARDS, "format")
MODEL_REWARDS = ("genrm", "dapo-genrm", "reward_model")
BUILT_IN_REWARDS = (*RULE_REWARDS, "remote_rm", *MODEL_REWARDS, "environment")
CUSTOM = "custom"
"""Stands for --custom-rm-path among the terms of a reward."""


def is_in_a_file(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[^\0]+\.py:\w+", name) is not None


class RewardSettings(JudgeSettings, SandboxSettings):
    """Rewards"""

    rm_type: str | None = None
    """A built-in reward: exact, f1, math, dapo, deepscaler, openr1mm, choice, code, format, remote_rm, genrm,
    dapo-genrm, reward_model or environment. A row's metadata.rm_type wins."""
    custom_rm_path: Location | None = None
    """Your own reward, as package.module.function or file.py:function. It is used instead of --rm-type."""
    rm_weights: dict[str, float] = {}
    """A weighted sum, such as {"math": 0.9, "format": 0.1}. A term is a built-in reward, a function, or custom."""
    eval_rm_type: str | None = None
    """The built-in reward of evaluation. Default: the training reward."""
    reward_key: str | None = None
    """The entry to train on when a reward returns a dict. Default: reward, else score."""
    group_rm: bool = False
    """Call your function with a list, the samples of one prompt; it returns a list."""
    rm_format_regex: str | None = None
    """The format reward is 1 if this is found in the response; a dot matches line breaks too. Default: if there is
    reasoning that ends, and then an answer."""
    rm_url: Annotated[str | None, Field(repr=False)] = None
    """Where remote_rm posts each sample."""
    rm_retries: NonNegativeInt = 3
    """How often remote_rm tries again, within --rm-timeout."""
    rm_timeout: Annotated[PositiveFloat, Field(le=86_400)] = 30.0
    """Seconds that one call of a reward may take."""
    rm_max_fault_share: Annotated[float, Field(ge=0, le=1)] = 0.25
    """Stop the run once the reward has failed on more than this share of the latest samples."""
    rm_workers: PositiveInt | None = None
    """Processes that run rewards. Default: one for every 8 cores, from 2 to 8."""
    rm_concurrency: PositiveInt = 32
    """Calls of an async function or of remote_rm that each of those processes runs at once."""

    @property
    def public_rm_url(self) -> str:
        """--rm-url without the parts that may hold a secret."""
        return without_secrets(self.rm_url or "")

    @property
    def default_reward(self) -> str | None:
        return "reward_model" if self.reward_model else "genrm" if self.genrm_model_path else None

    @property
    def own_rewards(self) -> list[str]:
        """The terms that are the user's functions."""
        return [name for name in self.reward_terms() if name not in BUILT_IN_REWARDS]

    def reward_terms(self, row_rm_type: object = None) -> dict[str, float]:
        """The rewards to sum, with their weights, for a row that has this `metadata.rm_type`.

        Raises ValueError unless that is a built-in reward or a function in a file. A row cannot name a module, since
        any installed code would then be within a data file's reach.
        """
        if self.custom_rm_path and not self.rm_weights:
            return {CUSTOM: 1.0}
        if row_rm_type and not is_in_a_file(row_rm_type) and (problem := self._problem_with(row_rm_type)):
            raise ValueError(f"metadata.rm_type: {problem} A row names a function of yours as file.py:function.")
        name = row_rm_type or self.rm_type or (None if self.rm_weights else self.default_reward)
        return {str(name): 1.0} if name else self.rm_weights

    def reads_label(self, name: str) -> bool:
        return name in LABEL_REWARDS or name == "dapo-genrm" or (name == "genrm" and self.genrm_template == "reference")

    def _problem_with(self, name: object) -> str | None:
        """Why `name` cannot be used as a built-in reward, if it cannot."""
        if name not in BUILT_IN_REWARDS:
            hint = suggestion(str(name), BUILT_IN_REWARDS)
            return f"{name!r} is not a built-in reward.{hint} There are: {', '.join(BUILT_IN_REWARDS)}."
        needs = {"remote_rm": "rm_url", "reward_model": "reward_model"}
        needed = "genrm_model_path" if str(name).endswith("genrm") else needs.get(str(name))
        return f"{name} needs {flag(needed)}." if needed and not getattr(self, needed) else None

    def for_evaluation(self) -> Self:
        if self.eval_rm_type is None:
            return self
        # Only a server's answer can have the entry that --reward-key names for the training reward.
        key = self.reward_key if self.eval_rm_type == "remote_rm" else None
        return self.replace(
            rm_type=self.eval_rm_type, custom_rm_path=None, rm_weights={}, group_rm=False, reward_key=key
        )

    @field_serializer("rm_url", when_used="json-unless-none")
    def _store_no_secret(self, _: str) -> str:
        return self.public_rm_url

    @field_validator("rm_format_regex")
    @classmethod
    def _regex_compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"--rm-format-regex is not a regular expression: {error}.") from None
        return pattern

    @field_validator("rm_url")
    @classmethod
    def _url_is_http(cls, url: str | None) -> str | None:
        return checked_url("--rm-url", url)

    @model_validator(mode="after")
    def _rewards_exist(self) -> Self:
        named = [("rm_weights", term) for term in self.rm_weights if term != CUSTOM and not re.search("[.:]", term)]
        named.append(("eval_rm_type", self.eval_rm_type or ""))
        if not self.custom_rm_path:  # Otherwise it is only there for the function to read.
            named.append(("rm_type", self.rm_type or ""))
        for setting, name in named:
            if name and (problem := self._problem_with(name)):
                raise ValueError(f"{flag(setting)}: {problem}")
        if self.genrm_url and not self.genrm_model_path:
            raise ValueError("--genrm-url needs the server's name for the judge as --genrm-model-path.")
        if self.rm_weights and self.rm_type:
            raise ValueError(f"--rm-type and --rm-weights exclude each other. Make {self.rm_type} one of the weights.")
        if self.rm_weights and bool(self.custom_rm_path) != (CUSTOM in self.rm_weights):
            raise ValueError('In --rm-weights, "custom" is the weight of --custom-rm-path. Give both or neither.')
        return self
