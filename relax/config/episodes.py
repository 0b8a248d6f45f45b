"""Episodes of several turns."""

from typing import Annotated, Any, Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from relax.config.section import Location, MaybePath, Section, Words, flag
from relax.config.urls import checked_url

DRIVERS = ("tools", "environment", "agent", "agent_command", "custom_generate_function_path")
ENVIRONMENT_PACKAGES = ("reasoning_gym", "verifiers", "openenv")


class EpisodeSettings(Section):
    """Tools, environments and agents"""

    tools: Annotated[list[str], Words, MaybePath] = []
    """Python functions that the model may call, each as file.py:function or package.module.function. python is
    built in, and runs in the sandbox."""
    environment: Location | None = None
    """A class with reset and step, as file.py:Class, which may be combined with --tools. Or another package's
    environment: reasoning_gym:DATASET, verifiers:ID, or openenv:URL."""
    environment_args: dict[str, Any] = {}
    """Keyword arguments of the environment, as JSON."""
    environment_allow_remote: bool = False
    """Lets a verifiers environment use its hosted sandboxes, judges and tool servers, with your keys for them."""
    agent: Location | None = None
    """Your own agent, as file.py:function. It reaches the policy through the OpenAI route."""
    agent_command: str | None = None
    """Your own agent, as a program. It gets OPENAI_BASE_URL and OPENAI_API_KEY, and the row as JSON on stdin."""
    agent_env: Annotated[list[str], Words] = []
    """Variables with the run's own keys, such as HF_TOKEN, that --agent-command may have too."""
    custom_generate_function_path: Location | None = None
    """Your own `async generate(args, sample, sampling_params)`, which fills in the Sample."""
    max_turns: PositiveInt = 8
    """Most replies of the model in an episode. Each may have --rollout-max-response-len tokens."""
    max_episode_tokens: PositiveInt | None = None
    """Most tokens in an episode's context, with its prompt. Default: the model's context."""
    episode_timeout: PositiveFloat = 600.0
    """Seconds after which an episode is cut off, and scored as it stands."""
    tool_timeout: PositiveFloat = 60.0
    """Seconds after which a tool's call becomes an observation that says so."""
    max_observation_chars: PositiveInt = 8000
    """The output of a tool is cut to this length."""
    episode_concurrency: PositiveInt = 256
    """Most episodes in progress at once."""

    @property
    def drivers(self) -> list[str]:
        """The settings in use that decide how an episode goes. Without any, it is one turn."""
        return [name for name in DRIVERS if getattr(self, name)]

    @property
    def has_chat_episodes(self) -> bool:
        """Whether episodes render messages at each turn. A custom generate function gets the prompt's tokens."""
        return bool(set(self.drivers) - {"custom_generate_function_path"})

    @property
    def environment_package(self) -> str | None:
        """The package that --environment comes from, unless it is the user's own class."""
        package, colon, _ = (self.environment or "").partition(":")
        return package if colon and package in ENVIRONMENT_PACKAGES else None

    @property
    def has_own_tasks(self) -> bool:
        """Whether the environment can supply the rows, so that no data file is needed."""
        return self.environment_package is not None

    @property
    def has_agent(self) -> bool:
        """Whether an episode needs the OpenAI route."""
        return bool(self.agent or self.agent_command)

    @field_validator("environment")
    @classmethod
    def _openenv_has_a_url(cls, name: str | None) -> str | None:
        if name and name.startswith("openenv:"):
            url = name.removeprefix("openenv:")
            checked_url("the server in --environment openenv:URL", url or "none")
            if set(url) & set("@?#"):  # The name is logged and recorded.
                raise ValueError("--environment openenv:URL cannot have a password or a query in its URL.")
        return name

    @model_validator(mode="after")
    def _one_driver(self) -> Self:
        if len(self.drivers) > 1 and self.drivers != ["tools", "environment"]:
            raise ValueError(f"{' and '.join(map(flag, self.drivers))} each run the episode. Give one of them.")
        if self.tools and self.environment_package:
            raise ValueError(f"--environment {self.environment_package}:... brings its own tools. Leave out --tools.")
        if self.environment_args and not self.environment:
            raise ValueError("--environment-args is given without --environment.")
        return self
