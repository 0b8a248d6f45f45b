"""A source of prompts, or a held-out set: its data, and the settings in which it differs from the run."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, NonNegativeFloat, ValidationError

from relax.config.episodes import DRIVERS
from relax.config.section import Paths, Section, explain
from relax.errors import suggestion
from relax.importing import is_path

COLUMN_SETTINGS = ("input_key", "label_key", "metadata_key", "tool_key")
REWARD_SETTINGS = ("rm_type", "custom_rm_path", "rm_weights")
_SHARED = (
    *COLUMN_SETTINGS,
    *("multimodal_keys", "data_encoding", "system_prompt", "apply_chat_template", "rollout_max_prompt_len"),
    *(*REWARD_SETTINGS, "reward_key", "group_rm", "rm_format_regex", "eval_pass_reward"),
    *(*DRIVERS, "environment_args", "environment_allow_remote", "max_turns", "max_episode_tokens"),
)
_SUFFIXES = re.compile(r"(\.(jsonl?|ndjson|[ct]sv|txt|parquet|arrow))?(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_SAYS_NOTHING = re.compile(r"(train|test|eval|validation|val|dev|data|main|default|part|shard)?[\W_]*", re.IGNORECASE)
_SHARD = re.compile(r"[-_.]?\d+-of-\d+.*|(?:^|[-_.])(?:(?:part|shard|chunk)[-_.]?\d+|0\d+|\d{5,})$")


def stem_of(path: str) -> str:
    """The name that a path gives its rows. A name such as `train-00000-of-00004` gives way to its folder's."""
    parts = [part for part in PurePath(path.removeprefix("<python>:").partition(":")[0]).parts if part.strip("./")]
    names = [_SUFFIXES.sub("", part, count=1) for part in reversed(parts) if not re.search(r"[*?\[]", part)]
    names = [_SHARD.sub("", name) for name in names]
    return next((name for name in names if not _SAYS_NOTHING.fullmatch(name)), (names or [""])[0] or "data")


class Entry(Section):
    """Its extra fields are settings. `Settings` validates them, since they depend on the run's."""

    model_config = ConfigDict(extra="allow")
    KIND: ClassVar[str]
    SETTINGS: ClassVar[tuple[str, ...]]
    SHORT_NAMES: ClassVar[dict[str, str]]

    path: Paths = ""

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.model_fields, "reward", *cls.SHORT_NAMES, *cls.SETTINGS]

    @classmethod
    def parse(cls, given: dict[Any, Any], name: object) -> Self:
        """Raises ValueError, which names the entry."""
        values: dict[str, Any] = {}
        for key, value in ((str(key).replace("-", "_"), value) for key, value in given.items()):
            if key not in (known := cls.known_keys()):
                hint = suggestion(key, known) or f" It may have: {', '.join(known)}."
                raise ValueError(f"the {cls.KIND} {name} cannot have {key}.{hint}")
            if key == "reward":
                key = "rm_weights" if isinstance(value, dict) else "custom_rm_path" if is_path(value) else "rm_type"
            if (key := cls.SHORT_NAMES.get(key, key)) in values:
                raise ValueError(f"the {cls.KIND} {name} gives {key} twice.")
            values[key] = value
        try:
            return cls(**values)
        except ValidationError as error:
            raise ValueError(f"the {cls.KIND} {name}: {explain(error, {key: key for key in values})}") from None

    @property
    def changes(self) -> dict[str, Any]:
        """To the run's settings. An entry's own reward or episode replaces the run's as a whole."""
        own, reset = dict(self.model_extra or {}), dict[str, Any]()
        if own.keys() & set(DRIVERS):
            reset |= dict.fromkeys(DRIVERS) | {"tools": [], "environment_args": {}}
            own |= {"tools": [own["tools"]]} if isinstance(own.get("tools"), str) else {}
        if own.get("environment") and not own.keys() & set(REWARD_SETTINGS):
            own["rm_type"] = "environment"
        if own.keys() & set(REWARD_SETTINGS):
            reset |= {"rm_type": None, "custom_rm_path": None, "rm_weights": {}, "reward_key": None, "group_rm": False}
        return reset | own

    def changed(self, **changes: Any) -> Self:
        return type(self)(**dict(self) | changes)


class Source(Entry):
    KIND = "source"
    SETTINGS = (*_SHARED, "rollout_max_response_len")
    SHORT_NAMES = {"max_response_len": "rollout_max_response_len", "max_prompt_len": "rollout_max_prompt_len"}

    name: str
    weight: NonNegativeFloat | None = None


class HeldOutSet(Entry):
    KIND = "held-out set"
    SHORT_NAMES = {
        "n_samples": "n_samples_per_eval_prompt",
        "temperature": "eval_temperature",
        "top_p": "eval_top_p",
        "top_k": "eval_top_k",
        "max_response_len": "eval_max_response_len",
        "max_prompt_len": "rollout_max_prompt_len",
    }
    SETTINGS = tuple(dict.fromkeys([*_SHARED, *SHORT_NAMES.values()]))


def paths_of(data: str | Entry | Sequence[str | Entry] | None) -> list[str]:
    if isinstance(data, Entry):
        return paths_of(data.path)
    return [data] if isinstance(data, str) and data else [path for each in data or () for path in paths_of(each)]


def from_word(value: Any) -> Any:
    """On a command line, an entry is a JSON object."""
    if not (isinstance(value, str) and re.match(r'\s*\{\s*["}]', value)):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"{value!r:.80} is not JSON: {error}.") from None


def parse_sources(value: Any) -> Any:
    """A list with a mapping in it becomes sources. Plain paths stay as they are."""
    given = [from_word(each) for each in (value if isinstance(value, list) else [value])]
    if not any(isinstance(each, dict | Source) for each in given):
        return value
    sources = [each if isinstance(each, Source) else _source(each, number) for number, each in enumerate(given, 1)]
    names = [source.name for source in sources]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two sources are named {twice}. Give each its own name.")
    if all(source.weight == 0 for source in sources):
        raise ValueError("every source has the weight 0, so there is nothing to train on.")
    return sources


def _source(given: Any, number: int) -> Source:
    given = given if isinstance(given, dict) else {"path": given}
    path, environment = given.get("path"), str(given.get("environment") or "")
    first = path[0] if isinstance(path, list) and path else path
    name = given.get("name") or (stem_of(first) if first and isinstance(first, str) else environment.rpartition(":")[2])
    return Source.parse(given | {"name": name or f"source {number}"}, name or f"number {number}")


def parse_held_out(name: object, value: Any) -> Any:
    value = from_word(value)
    value = {"path": value} if isinstance(value, list) else value
    return HeldOutSet.parse(value, name) if isinstance(value, dict) else value
