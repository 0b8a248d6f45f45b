"""The Ray actors around a trainer rank, an engine, and a model that scores. Only they import torch."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from relax.backends.devices import peak_memory_gb
from relax.backends.factory import make_engine
from relax.backends.interfaces import gloo_interface
from relax.backends.models import load_tokenizer
from relax.backends.protocols import Completion, Rank, Request
from relax.backends.stragglers import RankTime
from relax.config.settings import Settings
from relax.errors import RelaxError
from relax.jobs.diagnostics import enable_in_train_actor
from relax.jobs.stacks import key_on_ray
from relax.process import prepare_process
from relax.rollout.generation import response_text
from relax.runtime.ray.followers import ActorOptions, Followers
from relax.sample import Batch, TrainResult
from relax.stacks.listener import Listener, note_progress
from relax.stacks.snapshot import ENGINE, RANK

if TYPE_CHECKING:
    from relax.backends.sync import Receiver, Sender, WeightBucket
    from relax.backends.sync.zero_copy import ZeroCopySender

logger = logging.getLogger(__name__)


def _has_gpu(role: str) -> bool:
    """Whether the GPU that Ray assigned is real. A node can declare GPUs that it lacks, to try out a placement."""
    import torch

    if torch.cuda.is_available():
        return True
    if Path("/dev/nvidiactl").exists():
        raise RelaxError(f"the {role} was given a GPU, but torch {torch.__version__} cannot use it with this driver.")
    logger.warning("The %s was given a GPU that this node only declares, so it runs on the CPU.", role)
    return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class TrainerActor:
    def __init__(self, settings: Settings) -> None:
        prepare_process()
        enable_in_train_actor()
        self._settings = settings
        self._sender: tuple[list[str], Sender | ZeroCopySender] | None = None
        self._zero_copy: ZeroCopySender | None = None

    def introduce(self, index: int, count: int) -> tuple[int, int]:
        """Returns this process's id, and a free port on its node."""
        Listener(key_on_ray(), RANK, index, count)
        return os.getpid(), free_port()

    def ping(self) -> None:
        pass

    def start(self, rank: Rank, checkpoint: Path | None) -> None:
        import torch

        from relax.backends.learner import Learner

        if rank.device != "cpu" and _has_gpu("trainer"):
            torch.cuda.set_device(rank.device)
        else:
            rank = replace(rank, device="cpu")
        if rank.world_size > 1 and (interface := gloo_interface(ray.util.get_node_ip_address())):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        self._rank, self._trainer = rank, Learner(self._settings, rank)
        if checkpoint:
            self._trainer.load(checkpoint)

    def train(self, batch: Batch, step: int, kl_scale: float) -> tuple[TrainResult, RankTime]:
        from relax.backends.rank_time import measuring

        has_peers = self._rank.world_size > 1
        with measuring(self._rank.device) if has_peers else contextlib.nullcontext(RankTime()) as time_taken:
            result = self._trainer.train(batch, step, kl_scale)
        note_progress()
        return result, time_taken

    def assess(self, batch: Batch) -> dict[str, float]:
        return self._trainer.assess(batch)

    def send_weights(self, engines: dict[str, tuple[Any, bytes]], scratch: Path) -> str | None:
        """All ranks gather the weights, and rank 0 sends them. Returns the error on the engines' side, if any."""
        weights = self._trainer.policy.named_weights()

        def deliver(buckets: list[WeightBucket]) -> Callable[[], object]:
            pairs = zip(engines.values(), buckets, strict=True)
            loading = [engine.load_weights.remote(bucket) for (engine, _), bucket in pairs]
            return lambda: ray.get(loading)

        try:
            if self._rank.rank == 0:
                if not self._sender or self._sender[0] != list(engines):
                    self._close_sender()
                    receivers = [pickle.loads(receiver) for _, receiver in engines.values()]
                    self._sender = list(engines), self._make_sender(receivers, scratch)
                self._sender[1].send(weights, deliver)
        except Exception as error:
            self._close_sender()
            return str(error)
        finally:
            for _ in weights:
                pass
        return None

    def _make_sender(self, receivers: list[Receiver], scratch: Path) -> Sender | ZeroCopySender:
        from relax.backends.sync import make_sender
        from relax.backends.sync.zero_copy import ZeroCopySender, can_share, is_beside

        device, address = self._rank.device, self._rank.master_address
        beside = all(is_beside(receiver, device) for receiver in receivers)
        if self._rank.world_size == 1 and beside and can_share(self._settings, device):
            self._zero_copy = self._zero_copy or ZeroCopySender(receivers[0], device)
            self._zero_copy.serve(len(receivers))
            return self._zero_copy
        return make_sender(self._settings, receivers, device=device, address=address, scratch=scratch)

    def _close_sender(self) -> None:
        from relax.backends.sync import Sender

        if self._sender and isinstance(sender := self._sender[1], Sender):
            sender.close()
        self._sender = None

    def save(self, folder: Path) -> None:
        self._trainer.save(folder)

    def offload(self) -> bool:
        return self._trainer.offload()

    def onload(self) -> None:
        self._trainer.onload()


class EngineActor:
    def __init__(self, settings: Settings, followers: Sequence[tuple[str, ActorOptions]] = ()) -> None:
        prepare_process()
        self._settings, self._followers = settings, Followers(followers)

    async def introduce(self, slot: int) -> int:
        Listener(key_on_ray(), ENGINE, slot)
        self._followers.leader = ENGINE, slot
        return os.getpid()

    async def start(self, num_gpus: int, url: str | None) -> bytes:
        """Returns its Receiver, packed so that the controller can pass it on without importing torch."""
        from relax.backends.sync import describe_receiver

        settings = self._settings
        num_gpus = num_gpus if num_gpus and _has_gpu("engine") else 0
        make = partial(make_engine, settings, num_gpus, url)
        self._engine = await self._followers.start(make, settings, num_gpus, updated=True)
        self._tokenizer = load_tokenizer(settings.hf_checkpoint, settings.trust_remote_code)
        return pickle.dumps(getattr(self._engine, "receiver", None) or describe_receiver(settings, num_gpus))

    async def generate(self, requests: Sequence[Request]) -> ray.ObjectRef[list[list[Completion]]]:
        """Returns an object reference, which the router passes on without fetching it."""
        started = time.perf_counter()
        groups = await self._followers.while_alive(self._engine.generate(requests))
        seconds = time.perf_counter() - started
        note_progress()

        def finished(completion: Completion) -> Completion:
            return replace(completion, text=response_text(self._tokenizer, completion), seconds=seconds)

        return await asyncio.to_thread(lambda: ray.put([list(map(finished, group)) for group in groups]))

    async def pause(self) -> None:
        """Returns once nothing is running. Nothing starts until `finish_update`."""
        interrupt = [self._engine.abort()] if self._settings.partial_rollout else []
        await asyncio.gather(self._engine.begin_update(), *interrupt)

    async def load_weights(self, bucket: WeightBucket) -> None:
        await self._engine.load_weights(bucket)

    async def finish_update(self, version: int) -> float | None:
        """Returns its peak memory."""
        await self._engine.finish_update(version)
        return self._engine.peak_memory_gb()

    async def health(self) -> int:
        return await self._followers.while_alive(self._engine.health())

    async def offload(self, keep_weights: bool) -> None:
        await self._engine.offload(keep_weights)

    async def onload(self) -> None:
        await self._engine.onload()

    async def close(self) -> None:
        await self._engine.close()


class RewardModelActor:
    def __init__(self, settings: Settings, followers: Sequence[tuple[str, ActorOptions]] = ()) -> None:
        prepare_process()
        self._settings, self._followers = settings, Followers(followers)

    async def start(self, role: str, num_gpus: int, title: str, replica: int) -> int:
        Listener(key_on_ray(), title, replica)
        self._followers.leader = title, replica
        from relax.backends.reward_models import load_reward_model

        num_gpus = num_gpus if num_gpus and _has_gpu(role) else 0
        make = partial(load_reward_model, role, self._settings, num_gpus)
        served = self._settings.for_judge() if role == "genrm" else self._settings
        self._model = await self._followers.start(make, served, num_gpus, updated=False)
        return os.getpid()

    async def work(self, items: list[Any], options: Any) -> list[Any]:
        results = await self._followers.while_alive(self._model.work(items, options))
        note_progress()
        return results

    async def peak_memory(self) -> float:
        return peak_memory_gb(children=True)
