"""All the models that one trainer rank holds: the policy with its reference, and the critic if there is one."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from relax.algorithms.step import assess, train_step
from relax.backends.devices import peak_memory_gb
from relax.backends.factory import make_trainer
from relax.backends.protocols import Rank
from relax.config.settings import Settings
from relax.sample import Batch, TrainResult


class Learner:
    def __init__(self, settings: Settings, rank: Rank) -> None:
        self._settings, self._rank = settings, rank
        self.policy, self.critic = make_trainer(settings, rank), None
        self._by_folder = {".": self.policy}
        if settings.algorithm_spec.use_critic:
            self.critic = self._by_folder["critic"] = make_trainer(settings.for_critic(), rank)

    def train(self, batch: Batch, step: int, kl_scale: float = 1.0) -> TrainResult:
        started = time.perf_counter()
        with self._traced(step) if self._settings.profiles(step) else contextlib.nullcontext():
            result = train_step(self.policy, batch, self._settings, step, kl_scale, self.critic)
        result.metrics["trainer_time_s"] = time.perf_counter() - started
        result.metrics["peak_memory_gb.actor"] = peak_memory_gb()
        return result

    def assess(self, batch: Batch) -> dict[str, Any]:
        return assess(self.policy, batch, self._settings)

    @contextlib.contextmanager
    def _traced(self, step: int) -> Iterator[None]:
        folder = Path(self._settings.run_dir or ".") / "profile"
        folder.mkdir(parents=True, exist_ok=True)
        with torch.profiler.profile(activities=torch.profiler.supported_activities(), acc_events=True) as profile:
            yield
        profile.export_chrome_trace(str(folder / f"step-{step:06d}-rank-{self._rank.rank}.json"))

    def save(self, folder: Path) -> None:
        for name, trainer in self._by_folder.items():
            trainer.save(folder / name)

    def load(self, folder: Path) -> None:
        for name, trainer in self._by_folder.items():
            trainer.load(folder / name)

    def offload(self) -> None:
        for trainer in self._by_folder.values():
            trainer.offload()

    def onload(self) -> None:
        for trainer in self._by_folder.values():
            trainer.onload()
