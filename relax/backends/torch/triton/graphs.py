"""CUDA graphs of a decoding step, one for each shape of batch."""

import logging
from collections.abc import Callable, Hashable

import torch

logger = logging.getLogger(__name__)

Step = Callable[[], None]


def refuse_if_it_syncs(step: Step) -> None:
    """Runs the step, and raises RuntimeError if it makes the host wait for the device. Capturing such a step would fail
    in a way that can leave the device unusable."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._usable = device.type == "cuda"
        self._warm: set[Hashable] = set()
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
            if shape not in self._warm:
                try:
                    refuse_if_it_syncs(step)
                except RuntimeError as error:
                    logger.info("The engine decodes without CUDA graphs, which is correct but slower: %s", error)
                    self._usable = False
                    return step
                self._warm.add(shape)
            if addresses() != self._addresses:
                self._replays, self._addresses, self._pool = {}, addresses(), None
            self._replays[shape] = self._capture(step)
        return self._replays[shape]

    def _capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            step()
        self._pool = graph.pool()  # No step leaves anything in it, so all graphs share one.
        return graph.replay
