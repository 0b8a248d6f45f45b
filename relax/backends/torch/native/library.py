"""Compiles the kernels once for each processor and version of their source, and loads them."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC")
COMPILE_SECONDS = 120
WIDEST_VECTOR = 16


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, capture_output=True, check=True, timeout=COMPILE_SECONDS, cwd=SOURCES).stdout


def _load(compiler: list[str]) -> ctypes.CDLL:
    sources = sorted(path.name for path in SOURCES.glob("*.c"))
    # With -dD, the preprocessor prints the source and a macro for each feature of this processor.
    identity = hashlib.sha256(_run([*compiler, "-E", "-dD", *sources]) + repr(compiler).encode()).hexdigest()[:24]
    name = f"kernels-{identity}.so"
    kept = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "relax" / name
    if kept.exists():
        return ctypes.CDLL(str(kept))
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=kept.parent)
    except OSError:
        scratch = tempfile.TemporaryDirectory()
        kept = Path(scratch.name, name)
    with scratch as folder:
        _run([*compiler, "-shared", *sources, "-lm", "-o", str(built := Path(folder, name))])
        return ctypes.CDLL(str(built.replace(kept)))


@functools.cache
def _kernels() -> ctypes.CDLL | None:
    try:
        return _load([*shlex.split(os.environ.get("CC") or "cc"), *FLAGS])
    except (OSError, ValueError, RuntimeError, subprocess.SubprocessError):
        logger.info("The CPU kernels are off, which is correct but slower. They need AVX2, and cc with OpenMP.")
        return None


def kernels_for(*sizes: int) -> ctypes.CDLL | None:
    """Returns None if the kernels cannot be built, or if one of the sizes is not a multiple of the vector width."""
    return None if any(size % WIDEST_VECTOR for size in sizes) else _kernels()


def address(tensor: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> ctypes.c_void_p:
    if tensor is None:
        return ctypes.c_void_p()
    assert tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous()
    return ctypes.c_void_p(tensor.data_ptr())
