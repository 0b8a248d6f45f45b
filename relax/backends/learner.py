"""All the models that one trainer rank holds: the policy with its reference, and the critic if there is one."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relax.algorithms.step import assess, train_step
from relax.backends import sizes
from relax.backends.devices import peak_memory_gb
from relax.backends.factory import make_trainer
from relax.backends.gradient_watch import GradientWatch, Watched
from relax.backends.models import load_config
from relax.backends.protocols import Rank
from relax.backends.sync.zero_copy import can_share
from relax.backends.utilization import Metered, peak_flops
from relax.config.settings import Settings
from relax.sample import Batch, TrainResult

# A trainer and a colocated engine both stay on a GPU if their weights and optimizer take at most this share of it.
RESIDENT_SHARE = 0.5


class Learner:
    def __init__(self, settings: Settings, rank: Rank) -> None:
        self._settings, self._rank = settings, rank
        self.policy, self.critic = make_trainer(settings, rank), None
        self._by_folder = {".": self.policy}
        each = [settings]
        if settings.algorithm_spec.use_critic:
            each.append(settings.for_critic())
            self.critic = self._by_folder["critic"] = make_trainer(each[1], rank)
        self._described = [(own, load_config(own.hf_checkpoint, own.trust_remote_code)) for own in each]
        self._offloaded, self._watch = False, GradientWatch(settings, rank)

    def train(self, batch: Batch, step: int, kl_scale: float = 1.0) -> TrainResult:
        settings, started = self._settings, time.perf_counter()
        self._watch.begin(step)
        watched = [
            Watched("critic" if each is self.critic else "policy", each, self._watch)
            for each in self._by_folder.values()
        ]
        meters: list[Any] = [
            Metered(trainer, config, scores=own.algorithm_spec.trains_scorer, frozen_weights=bool(own.lora_rank))
            for trainer, (own, config) in zip(watched, self._described, strict=True)
        ]
        with self._traced(step) if self._settings.profiles(step) else contextlib.nullcontext():
            result = train_step(meters[0], batch, settings, step, kl_scale, *meters[1:])
        seconds = time.perf_counter() - started
        rate = sum(meter.flops for meter in meters) / seconds / self._rank.world_size
        peak = peak_flops(self._rank.device, settings.dtype_on(self._rank.device))
        result.metrics.update({"trainer_time_s": seconds, "mfu": rate / peak, "peak_memory_gb.actor": peak_memory_gb()})
        return replace(result, bad_update=self._watch.worst)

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
        self._watch.save(folder)

    def load(self, folder: Path) -> None:
        for name, trainer in self._by_folder.items():
            trainer.load(folder / name)
        self._watch.load(folder)

    def _fits_beside_the_engine(self) -> bool:
        settings, rank, config = self._settings, self._rank, self._described[0][1]
        if rank.world_size == 1 and can_share(settings, rank.device):
            return True  # The engine's weights are ours, and its cache takes the room of the gradients and activations.
        if rank.device == "cpu" or not settings.train_backend == settings.rollout_backend == "torch":
            return False
        width = sizes.value_bytes(settings, on_gpu=True)
        engine = width * sizes.parameters_with_towers(config)
        both = sizes.trainer_state_bytes(settings, config, rank.world_size, width) + engine
        return both <= RESIDENT_SHARE * torch.cuda.get_device_properties(rank.device).total_memory

    def offload(self) -> bool:
        """Makes room for a colocated engine. Returns whether both fit, so that nothing had to leave the GPU."""
        self._offloaded = not self._fits_beside_the_engine()
        for trainer in self._by_folder.values() if self._offloaded else ():
            trainer.offload()
        torch.cuda.empty_cache()
        return not self._offloaded

    def onload(self) -> None:
        for trainer in self._by_folder.values() if self._offloaded else ():
            trainer.onload()
        self._offloaded = False
