"""Real ranks and engines, without Ray, each in a process that listens as an actor does."""

import asyncio
import contextlib
import gc
import os
import secrets
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from relax.backends import rank_time
from relax.backends.factory import make_engine
from relax.backends.learner import Learner
from relax.backends.megatron.environment import environment
from relax.backends.protocols import Rank, Request, Sampling
from relax.config.settings import Settings
from relax.sample import Trajectory
from relax.stacks.collectives import pending
from relax.stacks.listener import Listener, note_progress
from relax.stacks.probe import watch_this_node
from relax.stacks.snapshot import ENGINE, RANK
from tests import forked
from tests.backends.megatron.ranks import _free_port

NODE = "10.0.0.7"
STUCK = Path(__file__).with_name("stuck.py")


def line_of(text):
    """The number of the last line of stuck.py that has the text."""
    return max(number for number, line in enumerate(STUCK.read_text().splitlines(), 1) if text in line)


def batch_of(count, length=12):
    random, targets = np.random.default_rng(0), np.arange(length // 2, length)
    return [
        Trajectory(
            random.integers(3, 200, length),
            targets,
            {"rollout_log_probs": np.full(len(targets), -5, np.float32)},
            reward=index % 2,
            group=index // 2,
        )
        for index in range(count)
    ]


def _main(key, role, index, count, work, arguments, started):
    gc.freeze()  # A collection would copy every page that the fork shares.
    torch.set_num_threads(1)
    Listener(key, role, index, count)
    try:
        work(started.set, *arguments)
    except RuntimeError as error:
        if "gloo" not in str(error):  # As when the test kills a peer.
            raise


class Parts(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.key, self.pids, self._started = secrets.token_hex(8), {}, []

    def start(self, role, index, count, work, *arguments):
        started = forked.CONTEXT.Event()
        process = forked.CONTEXT.Process(target=_main, args=(self.key, role, index, count, work, arguments, started))
        process.start()
        self.callback(process.join)
        self.callback(process.kill)
        self.pids[f"{role} {index}"] = process.pid
        self._started.append((process, started))

    def ranks(self, count, work, *arguments):
        port = _free_port()
        for index in range(count):
            self.start(RANK, index, count, work, Rank(index, count, "127.0.0.1", port), *arguments)
        return self

    def engines(self, count, model):
        for index in range(count):
            self.start(ENGINE, index, 0, generate, model)
        return self

    def watch(self, ready=lambda processes: True):
        """Watches them, once all have started, until what it sees is `ready`."""
        for process, started in self._started:
            while not started.wait(0.2):
                assert process.is_alive()
        while not ready(processes := watch_this_node([self.key], NODE, 0.5)):
            assert all(process.is_alive() for process, _ in self._started)
        return processes


def train(started, rank, model, fault, options):
    settings = Settings(hf_checkpoint=model, policy_loss=f"{STUCK}:loss", n_samples_per_prompt=2, **options)
    os.environ.update(environment(settings), FAULT=fault)
    learner = Learner(settings, rank)
    started()
    while True:
        learner.train(batch_of(6), 1)
        note_progress()


def generate(started, model):
    async def serve():
        engine = make_engine(Settings(hf_checkpoint=model), 0, None)
        while True:
            await engine.generate([Request([5, 6, 7], [0], Sampling(20))])
            note_progress()
            started()

    asyncio.run(serve())


def train_by_a_clock(started, rank, model, awaited, results):
    """Measures one step as the actor does. Rank 1 waits for a file, and the clock stands still but for 8 s then."""
    os.environ.update(FAULT="wait_for_a_file 1", AWAITED=str(awaited))
    learner = Learner(Settings(hf_checkpoint=model, policy_loss=f"{STUCK}:loss", n_samples_per_prompt=2), rank)
    rank_time.time = SimpleNamespace(perf_counter=lambda: 8.0 * awaited.exists())
    started()
    with rank_time.measuring("cpu") as time_taken:
        learner.train(batch_of(6), 1)
    results.put((rank.rank, time_taken))
    threading.Event().wait()


def has_reached(function, waiting):
    """Whether some rank is in that function, so many are in a collective, and none moves."""

    def ready(processes):
        functions = {frame.function for process in processes for thread in process.threads for frame in thread.frames}
        in_collectives = sum(bool(pending(process)) for process in processes)
        return function in functions and in_collectives == waiting and not any(each.moved for each in processes)

    return ready
