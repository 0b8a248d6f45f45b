"""Lists and objects that a cell holds as text, as pandas and NumPy print them."""

import ast
import contextlib
import json
import re
from typing import Any

from relax.data.cells import parse_cell, python_value

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_TEXTS = re.compile(rf"\s*\[\s*{_QUOTED}(?:\s*(?:,\s*)?{_QUOTED})*\s*\]\s*")
_NUMPY = ("array", "str_", "bool_", "float32", "float64", "int32", "int64")


class _WithoutNumpy(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        return self.visit(node.args[0]) if name in _NUMPY and node.args else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(float(node.id)) if node.id in ("nan", "inf") else node

    def visit_Constant(self, node: ast.Constant) -> Any:
        if node.value is Ellipsis:
            raise ValueError("NumPy has left the middle of a long array out")
        return node


def parse_lenient(text: str) -> Any:
    """Like `parse_cell`, but also accepts raw line breaks in JSON, and NumPy values. Returns other text unchanged."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    return text if (value := python_value(text, _WithoutNumpy())) is None else value


def list_of_texts(cell: str) -> str | list[str]:
    """Parses a list of quoted strings, with or without commas (NumPy prints none). [2, 3] stays text: an interval."""
    if not _TEXTS.fullmatch(cell):
        return cell
    items = parse_cell(f"[{', '.join(re.findall(_QUOTED, cell))}]")
    return items if isinstance(items, list) else cell
