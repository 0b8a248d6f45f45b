"""CUDA graphs of a decoding step, one for each shape of batch."""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable

import torch

logger = logging.getLogger(__name__)

Step = Callable[[], None]


def refuse_if_it_syncs(step: Step) -> None:
    """Runs the step, and raises if it makes the host wait. A capture that fails can leave the device unusable."""
    mode, seen = torch.cuda.get_sync_debug_mode(), list[tuple[int, str]]()
    with warnings.catch_warnings(action="always"):  # The mode is global, so an error could hit another thread.
        warnings.showwarning = lambda message, *_: seen.append((threading.get_ident(), str(message)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any(thread == threading.get_ident() and "synchronizing CUDA" in text for thread, text in seen):
        raise RuntimeError("the model's layers wait for results on the host.")


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._usable, self._checked = device.type == "cuda", False
        self._replays: dict[Hashable, Step] = {}
        self._addresses: Hashable = None
        self._pool: tuple[int, int] | None = None

    def replay_of(self, shape: Hashable, step: Step, addresses: Callable[[], Hashable]) -> Step:
        """A function that does what `step` does. `step` may be run meanwhile, so it must be idle.

        A graph holds the addresses of the weights and the cache. When one has moved, all graphs are captured again.
        """
        if not self._usable:
            return step
        if shape not in self._replays or addresses() != self._addresses:
            step()  # Compiles the kernels, and makes whatever is allocated at first use.
            if addresses() != self._addresses:
                self._replays, self._addresses, self._pool = {}, addresses(), None
            try:
                if not self._checked:
                    refuse_if_it_syncs(step)
                self._replays[shape], self._checked = self._capture(step), True
            except RuntimeError as error:
                logger.info("The engine decodes without CUDA graphs, which is correct but slower: %s", error)
                self._usable, self._replays = False, {}
                return step
        return self._replays[shape]

    def _capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            step()
        self._pool = graph.pool()  # No step leaves anything in it, so all graphs share one.
        return graph.replay
