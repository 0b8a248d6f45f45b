"""Imports what a user has named in a setting."""

import contextlib
import importlib
import importlib.util
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from relax.errors import UsageError, suggestion

_MACHINERY = (f"{Path(__file__).parent}/", str(Path(importlib.__file__).parent), "<frozen ")
GIVEN = "<python>:"
"""Starts the name of an object that was passed to `relax.train`."""
_given: dict[str, Any] = {}
_modules: dict[str, ModuleType] = {}
"""The user's files, each by its name in the setting. So a run that changes its directory still finds them."""


@contextlib.contextmanager
def named(value: Any, name: str) -> Iterator[str]:
    """A setting's value that stands for this object. One that can be imported is named by its module."""
    module = getattr(value, "__module__", "__main__")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        yield f"{module}:{name}"
        return
    name = GIVEN + (name if name.isidentifier() else "anonymous")
    path = next(path for n in itertools.count(1) if (path := name + f"_{n}" * (n > 1)) not in _given)
    _given[path] = value
    try:
        yield path
    finally:
        del _given[path]


def given(path: str) -> Any:
    if path not in _given:
        raise UsageError(f"{path} was a Python object that only its call of relax.train had. Name a file in its place.")
    return _given[path]


def forget_files() -> None:
    """Makes the next import of each user's file read it again, since it may have been edited."""
    for module in _modules.values():
        sys.modules.pop(module.__name__, None)
    _modules.clear()
    importlib.invalidate_caches()


def users_frames(frames: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    return traceback.StackSummary.from_list([frame for frame in frames if not frame.filename.startswith(_MACHINERY)])


def is_path(name: object) -> bool:
    """Whether a setting names the user's own code, and not something built in."""
    return isinstance(name, str) and (":" in name or "." in name)


def import_function(path: str) -> Callable[..., Any]:
    return import_object(path, "function", lambda value: callable(value) and not inspect.isclass(value))


def import_for(flag: str, path: str) -> Any:
    """The function, or the class, that a flag names."""
    try:
        return import_object(path, "function", callable)
    except UsageError as error:
        raise UsageError(f"{flag} {path} cannot be imported: {error}") from None


def import_object(path: str, kind: str, accepts: Callable[[Any], bool]) -> Any:
    """`path` is package.module.name, package.module:name or file.py:name.

    Raises UsageError with the cause, which the caller puts after the name of the setting.
    """
    if path.startswith(GIVEN):
        if not accepts(given(path)):
            raise UsageError(f"it is no {kind}.")
        return given(path)
    where, _, name = path.rpartition(":" if ":" in path else ".")
    if path.endswith(".py") or not where or not name.isidentifier():
        raise UsageError(f"write it as file.py:{kind} or package.module.{kind}.")
    try:
        module = _import_file(where) if where.endswith(".py") or "/" in where else importlib.import_module(where)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        frames = users_frames(traceback.extract_tb(error.__traceback__))
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UsageError(f"importing {where} raised {type(error).__name__}: {error}{place}.") from None
    if not accepts(found := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if accepts(value) and not key.startswith("_")]
        raise UsageError(f"{where} has no {kind} {name!r}.{suggestion(name, own)} It has: {', '.join(own) or 'none'}.")
    return found


def _import_file(name: str) -> ModuleType:
    if name not in _modules:
        _modules[name] = _run_file(Path(name).expanduser().absolute())
    return _modules[name]


def _run_file(file: Path) -> ModuleType:
    if not file.is_file() or file.suffix != ".py":
        raise UsageError(f"there is no Python file {file}.")
    # The file keeps its own name, so that its neighbours import the same copy, unless that would hide a module.
    sys.path.append(str(file.parent))
    spec = importlib.util.find_spec(file.stem) if file.stem.isidentifier() and file.stem != "__main__" else None
    if spec and spec.origin and Path(spec.origin).resolve() == file.resolve():
        return importlib.import_module(file.stem)
    spec = importlib.util.spec_from_file_location(f"relax_user_{len(sys.modules)}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
