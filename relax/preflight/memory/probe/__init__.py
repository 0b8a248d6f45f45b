"""Counts a layer's activations by running the real one, at its real widths, on a few tokens.

The layers run in a process of their own, which sees no GPU. So the caller imports neither torch nor Megatron, and is
spared the process groups and the patches that running them on a CPU takes.
"""

import atexit
import contextlib
import functools
import logging
import os
import pickle
import subprocess
import sys
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)


class LayerBytes(NamedTuple):
    """For one token of one rank."""

    kept: float
    """From the layer's forward pass until its backward pass."""
    peak: float
    """The most at any moment of the two, including what is kept."""


@functools.cache
def _worker(backend: str, owner: int) -> subprocess.Popen[bytes]:
    """It ends when its input does. `owner` gives a forked process a worker of its own."""
    variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__name__}.worker", backend],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | variables,
    )
    atexit.register(_end, worker)
    return worker


def _end(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), worker:
        worker.kill()


def start(backend: str) -> subprocess.Popen[bytes]:
    """Calling this early lets the worker's imports overlap the caller's."""
    return _worker(backend, os.getpid())


def probe(backend: str, *arguments: Any) -> Any:
    """What `measure(*arguments)` returns in that trainer's module here, or None if it cannot be run."""
    worker = start(backend)
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(pickle.dumps(pickle.dumps(arguments)))
        worker.stdin.flush()
        result, failure = pickle.load(worker.stdout)
    except (OSError, EOFError, pickle.PickleError) as error:
        result, failure = None, repr(error)
    if failure:
        logger.debug("The %s trainer's layers could not be run: %s", backend, failure)
    return result
