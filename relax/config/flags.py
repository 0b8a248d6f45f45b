"""Settings from a command line and the YAML file that it names."""

import argparse
import contextlib
import json
import textwrap
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from relax.config.files import read_settings_file
from relax.config.foreign import ALIASES, INSTEAD, MUST_BE_OFF, NOT_NEEDED, SLIME_DEFAULTS, SLIME_DEFAULTS_FLAG
from relax.config.rewards import REWARD_CHOICE
from relax.config.section import MaybePath, Section, Words, explain, flag
from relax.config.settings import Settings
from relax.errors import UsageError, suggestion
from relax.masking import masked_settings

S = TypeVar("S", bound=Section)
Entries = dict[str, tuple[Any, str]]
"""Settings from a file: the value of each, and its place."""


class Parser(argparse.ArgumentParser):
    """Reports bad usage as one message, and keeps the example's line breaks."""

    def __init__(self, prog: str, description: str, example: str, usage: str | None = None) -> None:
        super().__init__(
            prog=prog,
            usage=usage,
            description=textwrap.fill(description, 100),
            epilog="example:\n" + textwrap.indent(example, "  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def sections(model: type[Section]) -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    """The title of each section of `model`, with the settings that it declares."""
    for section in model.__mro__:
        names = [name for name in vars(section).get("__annotations__", {}) if name in model.model_fields]
        if names and issubclass(section, Section) and section is not Section:
            yield (section.__doc__ or "").splitlines()[0], {name: model.model_fields[name] for name in names}


def _kinds(annotation: Any) -> set[Any]:
    """The outermost types that an annotation admits."""
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return {kind for member in typing.get_args(annotation) for kind in _kinds(member)}
    if origin is typing.Annotated:
        return _kinds(typing.get_args(annotation)[0])
    return {origin or annotation}


def choices(field: FieldInfo) -> list[str]:
    members = [field.annotation, *typing.get_args(field.annotation)]
    return [str(value) for m in members if typing.get_origin(m) is typing.Literal for value in typing.get_args(m)]


def _json_reader(name: str, text_allowed: bool) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return text if text_allowed and not text.lstrip().startswith(("{", "[")) else json.loads(text)
        except ValueError as error:
            raise UsageError(f"{flag(name)} takes JSON, but {text!r} is not JSON: {error}.") from None

    return read


def _switch(name: str) -> Any:
    return "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction


def _add_flag(group: Any, name: str, field: FieldInfo) -> None:
    names = [flag(name), *(flag(alias) for alias, target in ALIASES.items() if target == name)]
    default = f" (default: {field.default})" if field.default and not field.is_required() else ""
    options: dict[str, Any] = {"help": f"{field.description or ''}{default}".replace("%", "%%")}
    kinds = _kinds(field.annotation)
    if kinds <= {bool, type(None)}:
        options["action"] = _switch(name)
    elif Words in field.metadata:
        options |= {"nargs": "+", "metavar": "WORD"}
        if MaybePath in field.metadata:  # Given again, the flag adds its files.
            options["action"] = "append" if dict in kinds else "extend"
    elif kinds & {dict, list, tuple}:
        options |= {"type": _json_reader(name, str in kinds), "metavar": "JSON"}
    else:
        options["metavar"] = "|".join(choices(field)) or ("N" if kinds & {int, float} else "TEXT")
    group.add_argument(*names, dest=name, default=argparse.SUPPRESS, **options)


def _split_server_flags(words: Sequence[str], model: type[Section]) -> tuple[list[str], dict[str, list[str]]]:
    """Takes out each --sglang-X that is not a setting of ours, with its values."""
    ours: list[str] = []
    server: dict[str, list[str]] = {}
    target = ours
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            target = ours
            if name.startswith("sglang-") and name.replace("-", "_") not in model.model_fields:
                target = server[name.removeprefix("sglang-")] = [value] if equals else []
                continue
        target.append(word)
    return ours, server


def _refuse(name: str, spell: Callable[[str], str], place: str, model: type[Section]) -> NoReturn:
    if name in INSTEAD:
        raise UsageError(f"{place}there is no setting {spell(name)}. Use {INSTEAD[name]}.")
    known = map(spell, [*model.model_fields, *ALIASES])
    raise UsageError(f"{place}there is no setting {spell(name)}.{suggestion(spell(name), known)}")


def _refuse_unless_off(name: str, value: Any, place: str) -> None:
    allowed, why = MUST_BE_OFF.get(name, ((), ""))
    with contextlib.suppress(TypeError, ValueError):
        value = float(value)
    if allowed and value not in allowed:
        raise UsageError(f"{place}{flag(name)} {value} is not supported: {why}. Set it to {allowed[0]}.")


def _has_gpus(resource: Any) -> bool:
    roles = resource.values() if isinstance(resource, dict) else ()
    return any(isinstance(role, list) and len(role) == 2 and role[1] for role in roles)


def _take_config_from_paths(arguments: argparse.Namespace) -> None:
    """In `--prompt-data a.csv job.yaml`, the flag has taken the settings file too."""
    for paths in (getattr(arguments, name, []) for name in ("prompt_data", "sft_data")):
        if getattr(arguments, "config", "") is None and len(paths) > 1 and paths[-1].endswith((".yaml", ".yml")):
            arguments.config = paths.pop()


def parse_settings(
    argv: Sequence[str],
    parser: Parser,
    model: type[S],
    *,
    base: dict[str, Any] | None = None,
    entries: Entries | None = None,
) -> tuple[S, argparse.Namespace]:
    """Adds the flags of `model` to `parser`, and returns the settings and the parser's own arguments.

    If the parser has an argument named `config`, it is a YAML file. Flags override that file, which overrides
    `base`. `entries` take the file's place. The namespace's `not_needed` lists the flags that were accepted and have
    no effect.
    """
    for title, fields in sections(model):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            _add_flag(group, name, field)
    for name, takes_value in NOT_NEEDED.items():
        action = "store" if takes_value else _switch(name)
        parser.add_argument(flag(name), action=action, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    parser.add_argument(SLIME_DEFAULTS_FLAG, action="store_true", help=argparse.SUPPRESS)
    words, server = _split_server_flags(argv, model) if "sglang_args" in model.model_fields else (list(argv), {})
    arguments, extra = parser.parse_known_args(words)
    for word in extra:
        if word.startswith("--"):
            name = word[2:].partition("=")[0]
            if "_" in name and name in model.model_fields:
                raise UsageError(f"there is no flag --{name}. Did you mean {flag(name)}?")
            _refuse(name.replace("-", "_"), flag, "", model)
    if extra:
        parser.error(f"unexpected argument {extra[0]!r}")

    _take_config_from_paths(arguments)
    config = getattr(arguments, "config", None)
    flags = {name: value for name, value in vars(arguments).items() if name in model.model_fields}
    values: dict[str, Any] = dict(SLIME_DEFAULTS) if arguments.slime_defaults else {}
    values |= {name: value for name, value in (base or {}).items() if name not in NOT_NEEDED}
    if not (config or base or entries) and _has_gpus(flags.get("resource")):
        values |= {"train_backend": "megatron", "rollout_backend": "sglang"}
    entries = read_settings_file(Path(config)) if config else entries or {}
    for name in MUST_BE_OFF.keys() & vars(arguments):
        _refuse_unless_off(name, getattr(arguments, name), "")
        entries = {key: entry for key, entry in entries.items() if key != name}
    arguments.not_needed = [flag(name) for name in NOT_NEEDED if name in arguments or name in entries]
    return _merged(model, values, entries, flags, server), arguments


def settings_from(keywords: dict[str, Any], config: Path | None) -> Settings:
    """The keywords are what flags are to a command line, and take the names of the YAML file."""
    flags, _, server = _sorted({name: (value, "relax.train") for name, value in keywords.items()}, Settings)
    return _merged(Settings, {}, read_settings_file(config) if config else {}, flags, server)


def _sorted(entries: Entries, model: type[Section]) -> tuple[dict[str, Any], dict[str, str], dict[str, list[str]]]:
    """The settings of `model` among the entries, their places, and the flags of the SGLang server."""
    values, places, server = {}, {}, {}
    for key, (value, place) in entries.items():
        name = ALIASES.get(key, key)
        if name in model.model_fields:
            values[name], places[name] = value, f"{place}: {key}"
        elif name in NOT_NEEDED or name in Settings.model_fields:
            _refuse_unless_off(name, value, f"{place}: ")
        elif not name.startswith("sglang_"):
            _refuse(name, str, f"{place}: ", Settings)
        elif value is not False:
            words = [] if value is True else [str(item) for item in (value if isinstance(value, list) else [value])]
            server[name.removeprefix("sglang_").replace("_", "-")] = words
    return values, places, server


def _merged(
    model: type[S], base: dict[str, Any], entries: Entries, flags: dict[str, Any], server: dict[str, list[str]]
) -> S:
    values, places, of_the_file = _sorted(entries, model)
    values, server = base | values, of_the_file | server
    if flags.keys() & {"rm_type", "custom_rm_path", "rm_weights"}:
        values = {name: value for name, value in values.items() if name not in REWARD_CHOICE}
    if "num_rollout" in flags:
        values.pop("num_epoch", None)
    values |= flags
    if server and "sglang_args" in model.model_fields:
        values["sglang_args"] = values.get("sglang_args", {}) | server
    masked_settings(values)  # Before any message can quote them.
    try:
        return model(**values)
    except ValidationError as error:
        raise UsageError(explain(error, {name: places[name] for name in places.keys() - flags.keys()})) from None
