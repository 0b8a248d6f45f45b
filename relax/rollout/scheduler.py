"""Keeps the engines supplied with prompts, and the trainer with scored groups."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from relax.config.settings import Settings
from relax.data.mixture import Prompts, stream_of
from relax.errors import RelaxError
from relax.rollout.accuracy import passes_and_failures
from relax.rollout.buffer import Buffer
from relax.rollout.episodes import Episodes
from relax.rollout.filters import load_filter
from relax.sample import Group, Prompt, Sample

Score = Callable[[list[Sample]], Awaitable[None]]
FILTERED_STEPS_LIMIT = 20


@dataclass
class RolloutBatch:
    """A step's groups, and what else happened while they were gathered."""

    groups: list[Group] = field(default_factory=list)
    dropped: list[tuple[Group, str]] = field(default_factory=list)
    """The filtered groups, each with the reason."""
    rows: dict[int, tuple[int, str]] = field(default_factory=dict)
    """The row and the source of each of those groups, by its index."""
    wait_time: float = 0.0
    reward_time: float = 0.0
    """The part of the wait that went to rewards. It is 0 under asynchrony, where they overlap everything."""

    @property
    def everything(self) -> list[Group]:
        return self.groups + [group for group, _ in self.dropped]


def _has_tokens_of(group: Group, version: int) -> bool:
    parts = (part for sample in group for part in (sample, *sample.continuations))
    return any(len(part.weight_versions) and part.weight_versions[-1] >= version for part in parts)


class RolloutScheduler:
    """Each prompt taken from the stream gets the next index, and stays pending until it is trained or dropped."""

    def __init__(self, settings: Settings, prompts: Prompts, episodes: Episodes, score: Score) -> None:
        self._settings, self._prompts, self._episodes, self._score = settings, prompts, episodes, score
        self._stream = stream_of(prompts, settings)
        self._by_source = settings.by_source()
        self._filter = load_filter(settings)
        size = settings.rollout_batch_size
        surplus = max(0, (settings.over_sampling_batch_size or 0) - size)
        self._buffer: Buffer[Group] = Buffer(
            size, settings.max_staleness, settings.num_rollout, surplus, settings.mask_offpolicy_in_partial_rollout
        )
        self._overlaps = bool(settings.max_staleness or settings.partial_rollout)
        self._pending: dict[int, Prompt] = {}
        self._carried: set[int] = set()
        """The groups that an earlier step began, if only new tokens are trained on."""
        self._next_index = 0
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._batch = RolloutBatch()
        self._dropped_in_a_row: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._failure: Exception | None = None

    @property
    def epoch(self) -> int:
        return self._stream.epoch

    @property
    def skipped(self) -> int:
        return self._stream.skipped

    def state(self) -> dict[str, Any]:
        """Pending prompts are saved with the cursor, so a resume generates them again instead of skipping them."""
        pending = {index: (prompt.row, prompt.source) for index, prompt in self._pending.items()} | self._batch.rows
        owed = [(index, *(place if self._settings.sources else place[:1])) for index, place in sorted(pending.items())]
        return {"stream": self._stream.state(), "next_index": self._next_index, "owed": owed}

    def restore(self, state: dict[str, Any], step: int) -> None:
        self._stream.restore(state["stream"])
        self._next_index = state["next_index"]
        for index, row, *source in state["owed"]:
            if prompt := self._prompts.sets[source[0] if source else ""].get(row):
                self._pending[index] = prompt
        self._buffer.step = step + 1

    async def next_batch(self, step: int | None = None) -> RolloutBatch:
        """Call it once the engines hold the weights that the step will train. Raises TimeoutError on a stall."""
        started, buffer = time.perf_counter(), self._buffer
        buffer.step = step or buffer.step  # Warm-up steps take no rollouts.
        buffer.version = buffer.step - 1
        self._fill()
        while not (result := buffer.take()):
            if not self._tasks:
                self._fill()
            self._changed.clear()
            if not self._failure:
                await asyncio.wait_for(self._changed.wait(), self._settings.stall_timeout)
            if self._failure:
                raise self._failure
        taken, expired = result
        for index in expired:  # They stay pending, and so are the first to start again.
            if task := self._tasks.pop(index, None):
                task.cancel()
        self._carried = set(buffer.due) if buffer.carries_over else set()
        done, self._batch = self._batch, RolloutBatch()
        done.groups, done.wait_time = list(taken.values()), time.perf_counter() - started
        done.rows |= {index: self._settle(index) for index in taken}
        if self._settings.prompt_sampling == "pass_rate":  # Only now, so that an interrupted step counts for nothing.
            for group in done.everything:
                row, source = done.rows[group[0].group_index]
                settings = self._by_source.get(source, self._settings)
                self._stream.observe(source, row, *passes_and_failures(group, settings))
        return done

    def _settle(self, index: int) -> tuple[int, str]:
        prompt = self._pending.pop(index)
        return prompt.row, prompt.source

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _fill(self) -> None:
        count = self._buffer.vacancies()
        indices = sorted(self._pending.keys() - self._buffer.due.keys())[:count]
        for prompt in self._stream.take(count - len(indices)):
            indices.append(self._next_index)
            self._pending[self._next_index] = prompt
            self._next_index += 1
        # Without overlap all go in one call, so that the engines' batching does not depend on timing.
        waves = [[index] for index in indices] if self._overlaps else [indices]
        for wave in filter(None, waves):
            task = asyncio.create_task(self._produce(wave))
            for index in wave:
                self._buffer.begin(index)
                self._tasks[index] = task

    async def _produce(self, indices: list[int]) -> None:
        try:
            groups = await self._episodes.run({index: self._pending[index] for index in indices})
            started = time.perf_counter()
            await self._score([sample for group in groups for sample in group])
            for index, group in zip(indices, groups, strict=True):
                del self._tasks[index]
                self._accept(index, group)
            if self._overlaps:
                self._fill()
            else:
                self._batch.reward_time += time.perf_counter() - started
        except Exception as error:
            self._failure = self._failure or error
        self._changed.set()

    def _accept(self, index: int, group: Group) -> None:
        if index in self._carried and not _has_tokens_of(group, self._buffer.step - 1):
            self._carried.remove(index)  # It ended just before the update, so it stays pending, and starts again.
            self._buffer.remove(index)
            return
        reason = self._filter(group)
        if not reason:
            self._buffer.finished[index] = group
            self._dropped_in_a_row.clear()
            return
        self._buffer.remove(index)
        self._batch.dropped.append((group, reason))
        self._batch.rows[index] = self._settle(index)
        self._dropped_in_a_row[reason] += 1
        limit = self._settings.max_filtered_groups or FILTERED_STEPS_LIMIT * self._settings.rollout_batch_size
        if self._dropped_in_a_row.total() >= limit:
            reasons = "; ".join(f"{count} because {why}" for why, count in self._dropped_in_a_row.most_common(3))
            raise RelaxError(
                f"the last {limit} groups were all dropped, so there is nothing to learn from: {reasons}. The task may "
                f"be too hard or already solved, or the reward may not read responses such as "
                f"{group[0].response[:200]!r}. --max-filtered-groups sets this limit."
            )
