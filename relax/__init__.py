"""Reinforcement learning for language models, in one process or on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relax.api import train

__version__ = "0.1.0"
__all__ = ["train"]


def __getattr__(name: str) -> Any:
    """`train` is imported when it is first used, so that the light commands start at once."""
    if name != "train":
        raise AttributeError(f"module 'relax' has no attribute {name!r}")
    return importlib.import_module("relax.api").train
