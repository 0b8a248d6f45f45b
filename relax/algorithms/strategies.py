"""Sample strategies: each draws the batch of a step. They run in the controller."""

from collections.abc import Callable
from typing import Any, Protocol

from relax.config.settings import Settings
from relax.sample import Batch


class Sources(Protocol):
    async def rollouts(self) -> Batch:
        """The step's scored samples. It may be called once a step."""
        ...

    def examples(self, rows: int) -> Batch:
        """The next rows of --sft-data, or of --prompt-data if the algorithm has no rollouts."""
        ...


async def rollouts(sources: Sources) -> Batch:
    return await sources.rollouts()


async def examples(sources: Sources, settings: Settings) -> Batch:
    return sources.examples(settings.rollout_batch_size)


async def mix(sources: Sources, settings: Settings) -> Batch:
    rows = round(settings.samples_per_step * settings.expert_ratio / (1 - settings.expert_ratio))
    return await sources.rollouts() + sources.examples(max(rows, settings.updates_per_step))


STRATEGIES: dict[str, Callable[..., Any]] = {function.__name__: function for function in (rollouts, examples, mix)}
