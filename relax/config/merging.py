"""Puts a job's settings together from its file and its flags, and validates them."""

import logging
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError

from relax.config.foreign import ALIASES, INSTEAD, LACKING, NOT_CARRIED_OVER, NOT_NEEDED, TRANSLATED
from relax.config.rewards import REWARD_CHOICE
from relax.config.section import Section, explain, flag
from relax.config.settings import Settings
from relax.config.translation import Translation
from relax.errors import suggestion
from relax.masking import masked_settings

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=Section)
Entries = dict[str, tuple[Any, str]]
"""Settings from a file: the value of each, and its place."""
_ENTRIES = {"the held-out set ": "eval_prompt_data", "the source ": "prompt_data"}


def add_entries(job: Translation, entries: Entries, model: type[Section]) -> None:
    """A command that reads only some sections passes over the file's other settings."""
    server = {}
    for key, (value, place) in entries.items():
        name = ALIASES.get(key, key)
        if name in Settings.model_fields.keys() - model.model_fields.keys():
            continue
        known = any(name in names for names in (model.model_fields, NOT_NEEDED, TRANSLATED, LACKING))
        if known or not name.startswith("sglang_"):
            job.values[name], job.places[name] = value, place
            if not known:
                _refuse_unknown(job, name, str, Settings)
        elif value is not False:
            words = [] if value is True else [str(item) for item in (value if isinstance(value, list) else [value])]
            server[name.removeprefix("sglang_").replace("_", "-")] = words
    _add_server_flags(job, server)


def add_flags(job: Translation, flags: dict[str, Any], server: dict[str, list[str]]) -> None:
    replaced = [*REWARD_CHOICE] if flags.keys() & {"rm_type", "custom_rm_path", "rm_weights"} else []
    for name in [*replaced, *["num_epoch"] * ("num_rollout" in flags), *flags]:
        for table in (job.values, job.places, job.origins):
            table.pop(name, None)
    job.values |= flags
    _add_server_flags(job, server)


def _add_server_flags(job: Translation, server: dict[str, list[str]]) -> None:
    if server and isinstance(earlier := job.values.get("sglang_args", {}), dict):
        job.values["sglang_args"] = earlier | server


def add_unknown(job: Translation, word: str, value: Any, model: type[Section]) -> None:
    """Takes a flag that the parser lacks."""
    name = word[2:].replace("-", "_")
    if "_" in word and name in model.model_fields:
        job.obstacles.add(f"there is no flag {word}. Did you mean {flag(name)}?", flag(name))
        return
    job.values[name] = value
    job.places.pop(name, None)
    if name not in LACKING:
        _refuse_unknown(job, name, flag, model)


def _refuse_unknown(job: Translation, name: str, spell: Callable[[str], str], model: type[Section]) -> None:
    masked_settings({name: job.values[name]})
    if name.startswith(NOT_CARRIED_OVER):
        lost = name.removeprefix(NOT_CARRIED_OVER)
        job.refuse(name, f"{lost} was not carried over from the script. Take the line out to train without it.")
        return
    hint = suggestion(spell(name), map(spell, [*model.model_fields, *ALIASES]))
    job.refuse(name, f"there is no setting {spell(name)}.{f' Use {INSTEAD[name]}.' if name in INSTEAD else hint}")


def validated(job: Translation, model: type[S]) -> S | None:
    """Refuses each setting that is wrong, and returns the rest. None if the rest are not valid by themselves."""
    masked_settings(job.values | job.variables)  # Before any message can quote them.
    job.values = {name: value for name, value in job.values.items() if name in model.model_fields}
    while True:
        try:
            return model(**job.values)
        except ValidationError as error:
            message = explain(error, {name: f"{place}: {name}" for name, place in job.places.items()})
            field = [str(name) for name in error.errors()[0]["loc"][:1]]
        # A fault of several settings is laid to the first that its message names.
        named = [word.replace("-", "_") for word in re.findall(r"--([\w-]+)", message)]
        named[:0] = [name for kind, name in _ENTRIES.items() if message.startswith(kind)]
        name = next((name for name in field or named if name in job.values), None)
        if name is None:
            job.obstacles.add(message)
            return None
        if field:
            job.refuse(name, message)
        else:
            job.obstacles.add(message)
            job.obstacles.set_aside.add(flag(name))
            job.refused[name] = job.values.pop(name), message


def accepted(settings: S | None, job: Translation) -> S:
    """Raises UsageError unless the job is whole. Otherwise exports its variables, and says what was left out."""
    job.obstacles.raise_if_any()
    assert settings is not None
    os.environ.update(job.variables)
    log_differences(job)
    return settings


def log_differences(job: Translation) -> None:
    if job.not_needed:
        logger.info("Not needed here, and accepted: %s", ", ".join(job.not_needed))
    for remark in job.remarks:
        logger.info("Note: %s.", remark)
