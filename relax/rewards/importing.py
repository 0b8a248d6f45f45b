"""Imports a function that a user has named in a setting."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from relax.errors import UsageError, suggestion
from relax.rewards.results import users_frames


def import_function(path: str) -> Callable[..., Any]:
    """`path` is package.module.function, package.module:function or file.py:function.

    Raises UsageError with the cause, which the caller puts after the name of the setting.
    """
    where, _, name = path.rpartition(":" if ":" in path else ".")
    if path.endswith(".py") or not where or not name.isidentifier():
        raise UsageError("write it as file.py:function or package.module.function.")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") or "/" in where else importlib.import_module(where)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        frames = users_frames(traceback.extract_tb(error.__traceback__))
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UsageError(f"importing {where} raised {type(error).__name__}: {error}{place}.") from None
    function = getattr(module, name, None)
    if not callable(function) or inspect.isclass(function):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
        raise UsageError(
            f"{where} has no function {name!r}.{suggestion(name, own)} It has: {', '.join(own) or 'none'}."
        )
    return function


def _import_file(file: Path) -> ModuleType:
    file = file.expanduser().absolute()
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
