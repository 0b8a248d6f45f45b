"""Writes a translated job as a settings file, with a comment for whatever was translated or left out."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from relax.config.flags import sections
from relax.config.foreign import NOT_CARRIED_OVER
from relax.config.settings import Settings
from relax.config.translation import Translation
from relax.masking import HIDDEN, masked_settings

WIDTH = 120
LOST = "NOT CARRIED OVER. Relax refuses this file until you have dealt with each of these, and taken its line out."


def _comment(text: str) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return [f"# {line}" for line in textwrap.wrap(printable, WIDTH - 2, break_on_hyphens=False, break_long_words=False)]


def _entry(name: str, value: Any, comment: str = "") -> list[str]:
    nested = isinstance(value, dict | list)
    text = yaml.safe_dump(
        {name: value}, default_flow_style=None if nested else False, sort_keys=False, allow_unicode=True, width=math.inf
    )
    lines, comments = text.rstrip("\n").split("\n"), _comment(comment)
    beside = len(lines) == len(comments) == 1 and len(lines[0]) + len(comments[0]) + 2 <= WIDTH
    return [f"{lines[0]}  {comments[0]}"] if beside else comments + lines


def _settings(settings: Settings, job: Translation) -> Iterator[str]:
    values = settings.model_dump(mode="json", include=set(job.values))
    for title, fields in sections(Settings):
        if names := [name for name in fields if name in values]:
            yield from ("", f"# {title}")
        for name in names:
            shown = masked_settings({name: values[name]})[name]
            is_url = name.endswith("_url") and shown != getattr(settings, name)
            hidden = "A secret was left out of this. Put it back." * (is_url or shown != values[name])
            yield from _entry(name, shown, hidden or job.origins.get(name, ""))


def settings_file(settings: Settings, job: Translation, source: str) -> str:
    lines = _comment(f"The job of {source}, as settings of Relax.")
    if job.refused:
        lines += ["", *_comment(LOST)]
        for name, (value, message) in job.refused.items():
            shown = HIDDEN if masked_settings({name: value})[name] != value else value
            lines += _entry(NOT_CARRIED_OVER + name, shown, message)
    lines += _settings(settings, job)
    notes = [f"{remark[0].upper()}{remark[1:]}." for remark in job.remarks]
    notes += [
        f"Set the variable {name} where you submit the job. The script gave it as a flag." for name in job.variables
    ]
    if job.not_needed:
        notes.append(f"Left out, since they cannot change the result: {', '.join(dict.fromkeys(job.not_needed))}.")
    for note in notes:
        lines += ["", *_comment(note)]
    return "\n".join(lines) + "\n"
