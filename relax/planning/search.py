"""Finds the fastest layouts that fit."""

import contextlib
import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

from relax.backends.megatron.layout import Layout
from relax.backends.sglang.command import passed_through
from relax.errors import UsageError
from relax.planning.step_time import Clock, StepTime
from relax.preflight.memory.choices import (
    Changes,
    engine_choices,
    engines_fit,
    holds,
    parallel_choices,
    saving_choices,
    trainer_fits,
)
from relax.preflight.memory.job import Job
from relax.preflight.memory.stages import CLOSE, FRACTION

# The trainer's shares of the GPUs, when it and the engines are apart.
TRAINER_SHARES = (1 / 4, 1 / 2, 3 / 4)
DENSE_SPLIT = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


class Proposal(NamedTuple):
    changes: Changes
    job: Job
    time: StepTime


@dataclass(frozen=True)
class Search:
    job: Job
    """The settings that the user gave stay as they are. Its layout is not read."""
    given: frozenset[str]
    capacity: float
    clock: Clock
    share: float = CLOSE
    """Of each limit, that a layout may take."""

    def best(self, gpus: int, count: int) -> list[Proposal]:
        """Fastest first. If there is room, the fastest of each kind of placement, colocated or apart, is among them."""
        placements, seen = list(self._placements(gpus)), set[tuple[object, ...]]()

        def is_wanted(proposal: Proposal) -> bool:
            """One for each placement and each way to split the dense layers. This may run layers, so it comes last."""
            job = proposal.job
            key = job.layout.ranks, job.layout.colocate, *(getattr(job.settings, name) for name in DENSE_SPLIT)
            if key in seen or not trainer_fits(job, self.capacity, self.share):
                return False
            seen.add(key)
            return True

        kinds = [
            heapq.merge(*(self._ranked(each) for each in placements if each["colocate"] == colocate), key=_seconds)
            for colocate in (True, False)
        ]
        firsts = sorted((first for kind in kinds for first in islice(filter(is_wanted, kind), 1)), key=_seconds)
        others = filter(is_wanted, heapq.merge(*kinds, key=_seconds))
        return sorted(islice(chain(firsts, others), count), key=_seconds)

    def _allows(self, changes: Changes) -> bool:
        settings = self.job.settings
        if FRACTION in (own := passed_through(settings)) and changes.get("sglang_args", own) != own:
            return False
        pinned = (self.given & changes.keys()) - {"sglang_args"}
        return all(changes[name] == getattr(settings, name) for name in pinned)

    def _placements(self, gpus: int) -> Iterator[Changes]:
        settings, node = self.job.settings, self.job.layout.gpus_per_node
        splits = [(gpus, 0, False)]
        if settings.samples_responses:
            unit = node if gpus > 2 * node else 1
            trainers = sorted({unit * max(round(share * gpus / unit), 1) for share in TRAINER_SHARES} - {gpus})
            splits = [(gpus, gpus, True), *((each, gpus - each, False) for each in trainers)]
        for trainer, engines, colocate in splits:
            resource = {"actor": (1, trainer)}
            if settings.algorithm_spec.use_critic:  # It shares the actor's ranks, whose number is the sum of the two.
                critic = trainer if colocate else trainer // 2
                resource = {"actor": (1, trainer if colocate else trainer - critic), "critic": (1, critic)}
            changes = {"resource": resource | ({"rollout": (1, engines)} if engines else {}), "colocate": colocate}
            if not engines or self._allows(changes):
                yield changes

    def _engines(self, job: Job) -> tuple[Changes, float] | None:
        """The fastest engines that fit, and the seconds of their rollout."""
        if not job.layout.engines:
            return {}, 0.0
        timed = []
        for changes in filter(self._allows, engine_choices(job) if job.settings.rollout_backend == "sglang" else [{}]):
            if holds(job, changes, lambda each: engines_fit(each, self.capacity, self.share)):
                timed.append((changes, self.clock.rollout(job.changed(changes), self.capacity)))
        # SGLang's own share comes first among a size's choices, and stays unless another is clearly faster.
        fastest = min((seconds for _, seconds in timed), default=0)
        return next((each for each in timed if each[1] <= 1.02 * fastest), None)

    def _ranked(self, placement: Changes) -> Iterator[Proposal]:
        """Fastest first. The engines fit, and the trainer may not."""
        try:
            job = self.job.changed(placement)
        except UsageError:
            return
        if not (engines := self._engines(job)):
            return
        job, sync = job.changed(engines[0]), self.clock.sync(job)
        overlapped = bool(job.settings.max_staleness) and not job.layout.colocate
        for seconds, changes in self._trainers(job):
            with contextlib.suppress(UsageError):
                time = StepTime(engines[1], seconds, sync, overlapped)
                yield Proposal(placement | changes | engines[0], job.changed(changes), time)

    def _trainers(self, job: Job) -> Iterator[tuple[float, Changes]]:
        """Fastest first. A layout's choices are listed only when it is next, and if the leanest of them may fit."""
        savings: dict[int, list[tuple[Changes, Job]]] = {}
        queue: list[tuple[float, int, Layout, Changes, bool]] = []
        for layout, parallel in (each for each in parallel_choices(job) if self._allows(each[1])):
            if layout.cp not in savings:
                choices = saving_choices(job, layout.cp, keep=self.given)
                savings[layout.cp] = [(each, job.changed(each)) for each in choices]
            queue.append((self.clock.training(savings[layout.cp][0][1], layout), len(queue), layout, parallel, False))
        heapq.heapify(queue)
        rough, order = replace(job, counted=False), 0
        while queue:
            seconds, _, layout, changes, is_whole = heapq.heappop(queue)
            if is_whole:
                yield seconds, changes
            elif holds(
                rough, changes | savings[layout.cp][-1][0], lambda j: trainer_fits(j, self.capacity, self.share)
            ):
                for saving, saver in savings[layout.cp]:
                    # Of two that are equally fast, the one that takes less memory comes first.
                    order -= 1
                    time = max(self.clock.training(saver, layout), seconds)
                    heapq.heappush(queue, (time, order, layout, changes | saving, True))


def _seconds(proposal: Proposal) -> float:
    return proposal.time.total


def propose(search: Search, gpus: int, count: int) -> list[Proposal]:
    """Layouts that come close to a limit are proposed only if no other fits."""
    return search.best(gpus, count) or replace(search, share=1.0).best(gpus, count)


def fewest_that_fit(search: Search, gpus: int) -> int | None:
    """The first power of two above `gpus` that would do, by the rough estimate."""
    rough, first = replace(search, job=replace(search.job, counted=False)), math.floor(math.log2(gpus)) + 1
    return next((2**power for power in range(first, max(first + 4, 11)) if rough.best(2**power, 1)), None)
