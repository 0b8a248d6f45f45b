"""Picks the prompt, the label and the metadata out of a record, the same way for every format."""

import ast
import contextlib
import decimal
import functools
import math
import re
import warnings
from typing import Any, NamedTuple

from pydantic_core import from_json

from relax.config.data import DataSettings
from relax.config.rewards import LABEL_REWARDS, RewardSettings
from relax.data.records import BadRow, fold
from relax.errors import suggestion
from relax.sample import Messages

ABSENT: Any = object()
LABEL_KEYS = ("label", "reward_model.ground_truth")
METADATA_KEYS = ("metadata", "extra_info")
CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)
LONGEST_PYTHON_LITERAL = 2**20  # Python's parser needs a hundred times a literal's size in memory.


class Row(NamedTuple):
    prompt: str | Messages
    label: Any
    metadata: dict[str, Any]


class Columns:
    """Reads one source's records in order. If the settings name a reward, each row must have what that needs."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._rewards = settings if isinstance(settings, RewardSettings) else RewardSettings()
        self._label_keys = (settings.label_key,) if settings.label_key else LABEL_KEYS
        self._metadata_keys = (settings.metadata_key,) if settings.metadata_key else METADATA_KEYS
        self._has_reward = isinstance(settings, RewardSettings)
        self._label_reader = _label_reader(self._rewards.reward_terms())
        self._found_label = self._found_metadata = False
        self._unlabelled: BadRow | None = None
        self.first: dict[str, Any] = {}
        """The first record that is not blank."""

    def finish(self) -> None:
        """Raises for what shows only once every record has been read."""
        if not self.first:
            raise BadRow("there are no rows")
        if self._unlabelled and (self._found_label or self._settings.label_key):
            raise self._unlabelled
        if self._settings.metadata_key and not self._found_metadata:
            raise _missing_column(self.first, self._settings.metadata_key, "--metadata-key")

    def read(self, record: Any, line: int) -> Row | None:
        """None for a blank row."""
        if not isinstance(record, dict):
            raise BadRow(f'a row must be an object such as {{"prompt": ..., "label": ...}}, not {record!r:.60}')
        prompt = _find(record, (self._settings.input_key,))
        if prompt is ABSENT or _is_blank(prompt):
            if all(map(_is_blank, record.values())):
                return None
            if prompt is ABSENT:
                raise _missing_column(record, self._settings.input_key, "--input-key")
            raise BadRow("the prompt is empty")
        self.first = self.first or record
        metadata = self._metadata(record)
        return Row(_prompt(prompt), self._label(record, metadata.get("rm_type"), line), metadata)

    def _label(self, record: dict[str, Any], rm_type: Any, line: int) -> Any:
        reader = self._label_reader
        if rm_type and self._has_reward:
            try:
                reader = _label_reader(self._rewards.reward_terms(rm_type))
            except ValueError as problem:
                raise BadRow(str(problem)) from None
        label = _find(record, self._label_keys)
        if label is ABSENT:
            if reader:
                raise _missing_column(record, self._label_keys[0], "--label-key")
            if not (self._unlabelled or rm_type):
                self._unlabelled = _missing_column(record, self._label_keys[0], "--label-key", line)
            return None
        self._found_label = True
        if _is_blank(label):
            if reader:
                raise BadRow(f"the label is empty, and the {reader} reward needs one")
            return None
        if reader and isinstance(label, dict):
            raise BadRow(
                f"the {reader} reward needs a label that is text, but this is an object with {', '.join(label)}. "
                "Reach into it with --label-key COLUMN.KEY"
            )
        return _number_as_text(label)

    def _metadata(self, record: dict[str, Any]) -> dict[str, Any]:
        value = _find(record, self._metadata_keys)
        self._found_metadata |= value is not ABSENT
        if value is ABSENT or _is_blank(value):
            metadata = {}
        elif isinstance(parsed := _unpacked(value), dict):
            metadata = parsed
        else:
            metadata = {self._metadata_keys[0]: value}
        return {"data_source": record["data_source"], **metadata} if "data_source" in record else metadata


def _missing_column(record: dict[str, Any], key: str, flag: str, line: int | None = None) -> BadRow:
    names = []
    for name, value in record.items():
        names += [str(name), *(f"{name}.{inner}" for inner in (value if isinstance(value, dict) else ()))]
    present = ", ".join(f"{name:.40}" for name in names[:40]) + (", ..." if len(names) > 40 else "")
    hint = suggestion(key, names)
    return BadRow(f"there is no column {key!r}. The row has: {present}.{hint} Add it, or set {flag}", line)


def _label_reader(terms: dict[str, float]) -> str | None:
    return next((name for name in terms if name in LABEL_REWARDS), None)


@functools.lru_cache(maxsize=256)
def _locate(names: tuple[str, ...], keys: tuple[str, ...]) -> tuple[str, str] | None:
    """The column that holds the first of `keys`, and the rest of a dotted key. Cached, since rows share their names."""
    for key in keys:
        for head, rest in ((key, ""), key.partition(".")[::2]):
            matches = [head] if head in names else [name for name in names if fold(name) == fold(head)]
            if len(matches) > 1:
                raise BadRow(f"the columns {' and '.join(map(repr, matches))} could each be {head!r}. Name one exactly")
            if matches:
                return matches[0], rest
    return None


def _find(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    if keys[0] in record:
        return record[keys[0]]
    place = _locate(tuple(record), keys)
    if place is None:
        return ABSENT
    column, rest = place
    if not rest:
        return record[column]
    inner = _unpacked(record[column])
    return _find(inner, (rest,)) if isinstance(inner, dict) else ABSENT


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _unpacked(value: Any) -> Any:
    """The list or object that a cell holds as text: in JSON, or as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return from_json(value)
        if len(value) <= LONGEST_PYTHON_LITERAL:
            faults = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
            with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
                # An array from NumPy is printed with line breaks where the commas would be.
                return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
    return value


def _number_as_text(value: Any) -> Any:
    """Makes 7, 7.0 and "7" one label, since which of them a file holds depends on the program that saved it."""
    if isinstance(value, str | bool):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return str(value) if isinstance(value, int | float | decimal.Decimal) else value


def _prompt(value: Any) -> str | Messages:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise BadRow("the prompt is binary data, not text") from None
    if isinstance(value, str):
        if not CHAT_AS_TEXT.match(value) or not isinstance(chat := _unpacked(value), list):
            return value
        value = chat
    if isinstance(value, list):
        return [_message(message) for message in value]
    if isinstance(text := _number_as_text(value), str):
        return text
    raise BadRow(f"the prompt must be text or a list of chat messages, not {value!r:.60}")


def _message(message: Any) -> dict[str, Any]:
    if isinstance(message, dict):
        role, content = message.get("role"), message.get("content")
        if len(message) == 2 and role in ("user", "system", "assistant") and isinstance(content, str):
            return {"role": role, "content": content}
        role, content = _find(message, ("role",)), _number_as_text(_find(message, ("content",)))
        # Parquet gives every message the keys of all the others, as nulls, which a template would take as present.
        rest = {key: value for key, value in message.items() if fold(key) not in ("role", "content")}
        rest = {key: value for key, value in rest.items() if value is not None}
        if "tool_calls" in rest and (content is ABSENT or content is None):
            content = ""
        if isinstance(content, list):
            content = "".join(map(_text_part, content))
        if isinstance(role, str) and isinstance(content, str):
            return {"role": role.strip().lower(), "content": content, **rest}
    raise BadRow(f'a chat message needs a "role" and a "content" that are text, but one is {message!r:.80}')


def _text_part(part: Any) -> str:
    if isinstance(part, dict) and isinstance(text := part.get("text"), str):
        return text
    raise BadRow(f"only text can be part of a message, not {part!r:.60}")
