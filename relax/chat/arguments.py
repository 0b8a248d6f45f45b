"""The types of a tool call's arguments."""

import ast
import contextlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Tools: TypeAlias = Sequence[dict[str, Any]]

LONGEST_PYTHON_LITERAL = 2**20  # Python's parser needs a hundred times a literal's size in memory.
_DEEPEST_REFERENCE = 8


@dataclass(frozen=True)
class Untyped:
    """An unquoted argument value. Only the tool's schema says whether 7 is a string or a number."""

    text: str


def as_json(text: str) -> Any:
    """Parses JSON. Returns None if the text is not JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return None


def as_literal(text: str, transformer: ast.NodeTransformer | None = None) -> Any:
    """Parses a Python literal. Returns None if the text is not one."""
    faults = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    if len(text) <= LONGEST_PYTHON_LITERAL:
        with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
            return ast.literal_eval(transformer.visit(tree) if transformer else tree)
    return None


def literal_as_json(text: str) -> Any:
    """Parses a Python literal into JSON's types. Returns None if that is not possible."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return as_json(json.dumps(as_literal(text)))
    return None


def _lookup(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _types(schema: Any, root: Any, depth: int = 0) -> list[Any]:
    """The JSON types that a schema explicitly allows, following unions and references."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return []
    types = [schema.get("type"), *_as_list(schema.get("type")), *["null"] * bool(schema.get("nullable"))]
    types += ["string" for value in [schema.get("const"), *_as_list(schema.get("enum"))] if isinstance(value, str)]
    members = [member for union in ("anyOf", "oneOf", "allOf") for member in _as_list(schema.get(union))]
    if isinstance(reference := schema.get("$ref"), str):
        members.append(_lookup(root, *reference.split("/")[1:]))
    return types + [name for member in members for name in _types(member, root, depth + 1)]


def _coerce(text: str, types: list[Any]) -> Any:
    if text.strip() in ("null", "None") and ("null" in types or "string" not in types):
        return None
    if "string" in types:
        return text
    # Some templates print a value as Python does.
    return next((value for read in (as_json, literal_as_json) if (value := read(text)) is not None), text)


def coerce_arguments(name: str, arguments: dict[str, Any], tools: Tools) -> dict[str, Any]:
    functions = (tool.get("function", tool) for tool in tools)
    root = next((function.get("parameters") for function in functions if function.get("name") == name), None)
    return {
        key: _coerce(value.text, _types(_lookup(root, "properties", key), root))
        if isinstance(value, Untyped)
        else value
        for key, value in arguments.items()
    }
