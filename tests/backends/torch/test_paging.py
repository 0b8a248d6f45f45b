"""The paged cache: its accounts under seeded random load, and the engine's results when pages are scarce."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from relax.backends.protocols import Request, Sampling
from relax.backends.torch.decoding import Row
from relax.backends.torch.pages import NULL_PAGE, PAGE_TOKENS, PagePool
from relax.backends.torch.scheduler import Scheduler, slots_of
from relax.backends.torch.triton.decode_batch import plan_spans
from tests.backends.torch.helpers import make_trainer
from tests.backends.torch.test_engine import gap, make_engine, requests, stock_gap, tokens, trajectories
from tests.tiny import save_tiny_model


class Simulation:
    """Stands in for the model. A slot holds the whole prefix that its key was computed from, so any mix-up shows."""

    def __init__(self, pages, most_idle=None):
        self.pool, self.slots, self.seen = PagePool(pages, most_idle or pages), {}, Counter()
        self.scheduler = Scheduler(self.pool, lambda row: self.seen.update(preempted=not row.finish))

    def add(self, prompt, samples, length, salt=""):
        request = Request(prompt, list(range(samples)), Sampling(length, stop_token_ids=(0,), cache_salt=salt))
        self.scheduler.add(rows := [Row(request, random.Random(seed + len(prompt))) for seed in request.seeds])
        return rows

    def contents(self, row, start, end):
        every = (row.request.sampling.cache_salt, *row.request.tokens, *row.tokens)
        return {slot: every[: start + at + 2] for at, slot in enumerate(slots_of(row, start, end).tolist())}

    def read(self, row, end):
        assert self.contents(row, 0, end).items() <= self.slots.items()

    def step(self, budget=64, steps=1):
        if chunks := self.scheduler.plan_prefill(budget):
            assert sum(len(chunk.tokens) for chunk in chunks) <= budget
            for chunk in chunks:
                self.slots |= self.contents(chunk.rows[0], chunk.start, chunk.end)
                self.seen.update(prefilled=len(chunk.tokens), chunked=not chunk.is_last)
            for chunk in chunks:
                self.read(chunk.rows[0], chunk.end)
            for rows in (chunk.rows for chunk in chunks if chunk.is_last):
                for row in rows:
                    row.append(row.rng.randrange(30), 0.0)
                for source, target in self.scheduler.fork(rows):
                    for offset in range(PAGE_TOKENS):
                        self.slots[target * PAGE_TOKENS + offset] = self.slots.get(source * PAGE_TOKENS + offset)
        else:
            rows = self.scheduler.plan_decode(steps)
            assert rows
            for row in (row for _ in range(steps) for row in rows if not row.finish):
                assert self.pool.holders[row.pages[row.cached // PAGE_TOKENS]] == 1
                self.slots |= self.contents(row, row.cached, row.length)
                self.read(row, row.length)
                row.append(row.rng.randrange(30), 0.0)
        self.settle()

    def settle(self):
        self.scheduler.drop_finished()
        held = Counter(
            page for rows in (self.scheduler.running, *self.scheduler.queue) for r in rows for page in r.pages
        )
        assert held == self.pool.holders and NULL_PAGE not in held
        assert len(held) + self.pool.available == self.pool.capacity
        self.seen.update(shared=max(held.values(), default=0) > 1)

    @property
    def busy(self):
        return self.scheduler.running or self.scheduler.queue

    def finish(self, **options):
        while self.busy:
            self.step(**options)


def test_under_random_load_every_row_reads_its_own_keys_ends_and_leaves_no_page_held():
    seen = Counter()
    for seed in range(60):
        rng, calls = random.Random(seed), []
        world = Simulation(rng.choice([10, 14, 40]), rng.choice([2, None]))
        for _ in range(60):
            if rng.random() < 0.25:  # A new prompt, often with the opening of an earlier conversation.
                earlier = rng.choice(rng.choice(calls)) if calls else None
                opening = (earlier.request.tokens + earlier.tokens)[: rng.choice([0, 16, 37, 80])] if earlier else []
                prompt = opening + [rng.randrange(2) for _ in range(rng.randrange(not opening, 20))]
                calls.append(world.add(prompt, rng.choice([1, 2, 6]), rng.randrange(1, 45), rng.choice(["", "", "x"])))
            elif rng.random() < 0.1 and calls:
                for row in rng.choice(calls):
                    seen.update(aborted=not row.finish)
                    row.finish = row.finish or "abort"
                world.settle()
            elif world.busy:
                world.step(rng.choice([7, 40, 200]), rng.choice([1, 16]))
        world.finish()
        assert all(row.finish and not row.pages for rows in calls for row in rows)
        assert sorted(world.pool.take(world.pool.capacity)) == list(range(1, world.pool.capacity + 1))
        seen += world.seen
    assert min(seen[event] for event in ("preempted", "aborted", "shared", "chunked")) > 50, seen


def test_a_group_holds_and_reads_its_prompt_once_and_a_later_turn_prefills_only_what_is_new():
    world, prompt = Simulation(100), list(range(1, 151))
    rows = world.add(prompt, 8, 20)
    world.step(budget=200)
    assert world.seen["prefilled"] == 150 and len(world.pool.holders) == 150 // 16 + len(world.scheduler.running)
    together, alone = plan_spans(world.scheduler.running, 64)
    assert [(span.tokens, span.last_key) for span in together] == [(len(alone), 128)]
    assert {span.first_key for span in alone} == {128}
    world.finish()
    longest = max(rows, key=lambda row: row.length)
    for salt, prefilled in (("", 170 + 5 - 160), ("other", 175)):
        world.seen.clear()
        world.add(prompt + longest.tokens + [9] * 5, 1, 1, salt)
        world.finish()
        assert world.seen["prefilled"] == prefilled


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize(
    "limit", [{"engine_max_cache_gb": 1e-9}, {"engine_max_cache_gb": 6e-5}, {"max_tokens_per_gpu": 5}], ids=str
)
def test_a_full_cache_and_a_chunked_prefill_change_no_sample(tiny_model, kernels, limit):
    asked = requests(40, stop_token_ids=(1, 2, 3))
    roomy = asyncio.run(make_engine(tiny_model).generate(asked))
    tight = asyncio.run(make_engine(tiny_model, kernels=kernels, **limit).generate(asked))
    assert tokens(tight) == tokens(roomy) and stock_gap(tiny_model, trajectories(asked, tight)) < 1e-4


def test_routed_experts_survive_preemption_reuse_and_an_abort(tmp_path):
    folder, asked = save_tiny_model(tmp_path, "qwen3_moe"), requests(30, stop_token_ids=(1, 2, 3))
    engine = make_engine(folder, use_rollout_routing_replay=True, engine_max_cache_gb=6e-5)
    batch = trajectories(asked, asyncio.run(engine.generate(asked)))
    again = [replace(asked[0], tokens=batch[-1].tokens.tolist())]
    batch += trajectories(again, asyncio.run(engine.generate(again)))

    async def abort_while_a_row_is_preempted():
        call, queue = asyncio.create_task(engine.generate(asked)), lambda: list(engine._decoder._scheduler.queue)
        while not any(rows[0].tokens for rows in queue()):
            await asyncio.sleep(0)
        await engine.abort()
        return await call

    batch += [t for t in trajectories(asked, asyncio.run(abort_while_a_row_is_preempted())) if len(t.targets)]
    assert all(t.routed_experts.shape == (len(t.tokens) - 1, 2, 2) for t in batch)
    assert gap(batch, make_trainer(folder, use_rollout_routing_replay=True).log_probs(batch)) < 1e-4


def test_what_another_salt_left_in_the_cache_changes_no_bit(tiny_model):
    asked = [Request(list(range(40 + n)), [n], Sampling(4)) for n in range(3)]
    used, fresh = make_engine(tiny_model), make_engine(tiny_model)
    asyncio.run(used.generate([Request(list(range(33)), [0], Sampling(1, cache_salt="evaluation"))]))
    for (one,), (other,) in zip(*(asyncio.run(engine.generate(asked)) for engine in (used, fresh)), strict=True):
        np.testing.assert_array_equal(one.log_probs, other.log_probs)
