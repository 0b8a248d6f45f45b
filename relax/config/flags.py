"""Settings from a command line and the YAML file that it names."""

import argparse
import json
import textwrap
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from relax.config import slime
from relax.config.files import read_settings_file
from relax.config.foreign import ALIASES, ENTRYPOINT_FLAG, LACKING, NOT_NEEDED, SLIME_FLAG, TRANSLATED
from relax.config.merging import Entries, S, accepted, add_entries, add_flags, add_unknown, validated
from relax.config.section import MaybePath, Section, Words, flag
from relax.config.settings import Settings
from relax.config.translation import Translation
from relax.errors import UsageError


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


def _add_foreign_flags(parser: Parser) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for name, takes_value in (NOT_NEEDED | {name: bool(kind) for name, (kind, _) in TRANSLATED.items()}).items():
        # A script may give --wandb-key a variable that is not set.
        optional: dict[str, Any] = {"nargs": "?"} if name == "wandb_key" else {}
        parser.add_argument(flag(name), action="store" if takes_value else _switch(name), **optional, **hidden)
    parser.add_argument(ENTRYPOINT_FLAG, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(SLIME_FLAG, choices=slime.PROGRAMS, help=argparse.SUPPRESS)


def _parse(parser: Parser, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Also returns the flags that the parser lacked. Each takes the words up to the next flag."""
    extra = parser.parse_known_args(words)[1]
    unknown = list(dict.fromkeys(word.partition("=")[0] for word in extra if word.startswith("--") and word != "--"))
    for name in unknown:
        parser.add_argument(name, dest=name, nargs="*", help=argparse.SUPPRESS)
    arguments, extra = parser.parse_known_args(words)
    if extra:
        parser.error(f"unexpected argument {extra[0]!r}")
    # In `--prompt-data a.csv job.yaml`, the flag has taken the settings file too.
    for name in ("prompt_data", "sft_data", *(name for name in unknown if name[2:].replace("-", "_") not in LACKING)):
        taken, own = getattr(arguments, name, []), int(name not in unknown)
        if getattr(arguments, "config", "") is None and len(taken) > own and taken[-1].endswith((".yaml", ".yml")):
            arguments.config = taken.pop()
    return arguments, unknown


def read_flags(
    argv: Sequence[str],
    parser: Parser,
    model: type[S],
    *,
    base: dict[str, Any] | None = None,
    entries: Entries | None = None,
    job: Translation | None = None,
) -> tuple[S | None, argparse.Namespace, Translation]:
    """As `parse_settings`, but what is refused is only noted in the translation, and the settings do without it.

    `job` is what the flags are added to, if that is another system's settings.
    """
    for title, fields in sections(model):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            _add_flag(group, name, field)
    _add_foreign_flags(parser)
    words, server = _split_server_flags(argv, model) if "sglang_args" in model.model_fields else (list(argv), {})
    arguments, unknown = _parse(parser, words)
    config, job = getattr(arguments, "config", None), job or Translation()
    job.values |= {name: value for name, value in (base or {}).items() if name not in NOT_NEEDED}
    only_flags = not (config or entries or job.values)
    add_entries(job, read_settings_file(Path(config)) if config else entries or {}, model)

    known = {*model.model_fields, *NOT_NEEDED, *TRANSLATED}
    flags = {name: value for name, value in vars(arguments).items() if name in known}
    add_flags(job, flags, server)
    for word in unknown:
        taken = getattr(arguments, word)
        add_unknown(job, word, taken[0] if len(taken) == 1 else taken or True, model)
    # Only slime has this flag, so its script stays slime's when it is made to submit our entrypoint.
    is_slimes = arguments.slime_defaults and flags.keys() & {"actor_num_nodes", "actor_num_gpus_per_node"}
    slime.translate(job, arguments.slime_program or (slime.PROGRAMS[0] if is_slimes else None))
    if arguments.slime_defaults and job.origins.get("algorithm") is None:
        job.derive("apply_chat_template", False, "the default of relax.entrypoints.train")
    if only_flags and _has_gpus(job.values.get("resource")):
        for name, backend in (("train_backend", "megatron"), ("rollout_backend", "sglang")):
            job.derive(name, backend, "the default of a command line with GPUs")
    return validated(job, model), arguments, job


def _has_gpus(resource: Any) -> bool:
    roles = resource.values() if isinstance(resource, dict) else ()
    return any(isinstance(role, list) and len(role) == 2 and role[1] for role in roles)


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
    `base`. `entries` take the file's place.
    """
    settings, arguments, job = read_flags(argv, parser, model, base=base, entries=entries)
    return accepted(settings, job), arguments


def settings_from(keywords: dict[str, Any], config: Path | None) -> Settings:
    """The keywords are what flags are to a command line, and take the names of the YAML file."""
    job, given = Translation(), Translation()
    add_entries(job, read_settings_file(config) if config else {}, Settings)
    given.obstacles = job.obstacles
    add_entries(given, {name: (value, "relax.train") for name, value in keywords.items()}, Settings)
    add_flags(job, given.values, given.values.pop("sglang_args", {}))
    slime.translate(job, None)
    return accepted(validated(job, Settings), job)
