"""What the loop needs of a runtime. `relax.runtime.local` and `relax.runtime.ray` each provide it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from relax.backends.protocols import Completion, Request
from relax.rollout.openai_api import AgentSessions
from relax.sample import Batch, TrainResult


class TrainerGroup(Protocol):
    """All ranks of the trainer, called as one."""

    async def train(self, batch: Batch, step: int, kl_scale: float) -> TrainResult: ...

    async def assess(self, batch: Batch) -> dict[str, float]:
        """The loss on held-out examples."""

    async def save(self, folder: Path) -> None: ...


class EnginePool(Protocol):
    """The engines that hold the current weights. An algorithm without rollouts has none."""

    @property
    def peak_memory_gb(self) -> float | None: ...

    async def generate(self, requests: Sequence[Request]) -> list[list[Completion]]: ...

    async def prepare_for_training(self) -> None:
        """Until `update_weights`, no engine joins the pool, and colocated engines leave their GPUs to the trainer."""

    async def update_weights(self, version: int) -> None:
        """Gives every engine the trainer's weights."""

    async def explain_stall(self) -> str:
        """Logs the stacks, and says in a sentence where the work is stuck."""


class RewardModels(Protocol):
    """The judge (role `genrm`) and the reward model (role `reward_model`)."""

    async def call(self, role: str, items: list[Any], options: Any) -> list[Any]: ...

    async def peak_memory_gb(self) -> dict[str, float]:
        """By role."""


class Runtime(Protocol):
    @property
    def trainers(self) -> TrainerGroup: ...

    @property
    def engines(self) -> EnginePool: ...

    @property
    def reward_models(self) -> RewardModels: ...

    @property
    def sessions(self) -> AgentSessions: ...

    @property
    def dtype(self) -> str:
        """The trainer's compute dtype."""

    async def start(self) -> None:
        """Loads the models. The engines then hold the trainer's weights."""
