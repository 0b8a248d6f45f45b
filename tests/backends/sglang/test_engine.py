"""One real server, with two tensor-parallel ranks and a mixture of experts, against transformers."""

import asyncio
import re
from pathlib import Path

import psutil
import pytest
import requests
import torch

from relax.backends.devices import peak_memory_gb
from relax.backends.protocols import Request, Sampling
from relax.backends.sglang.engine import SGLangEngine
from relax.backends.sync.disk import DiskBucket
from relax.backends.sync.transport import Entry
from relax.errors import RelaxError
from tests.backends.sglang.helpers import (
    PROMPT,
    Policy,
    assert_a_tensor_that_the_server_skips_is_named,
    assert_each_dropped_tensor_is_named,
    require_sglang,
    sample,
    settings_for,
)
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.cluster

CONTEXT = 4096
LONG = 4000  # Takes many seconds, so that it is still running whenever a test acts on it.
MODEL_EOS = list(range(0, 256, 4))  # A quarter of the vocabulary, so that the server soon meets one.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"tie_word_embeddings": False, "max_position_embeddings": CONTEXT, "eos_token_id": MODEL_EOS}
    # Wide enough for its weights to fill several buckets.
    return save_tiny_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", moe_intermediate_size=512, **shape)


@pytest.fixture(scope="module")
def engine(model, run):
    require_sglang()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setenv("CXX", "/no/compiler")
        engine = SGLangEngine(settings_for(model, use_rollout_routing_replay=True), 2)
    yield engine
    run(engine.close())


@pytest.fixture(scope="module")
def policy(model, tmp_path_factory):
    return Policy(model, tmp_path_factory.mktemp("scratch"))


async def start_long_generation(engine):
    task = asyncio.create_task(sample(engine, LONG, count=2))
    await asyncio.sleep(1.5)
    return task


@pytest.mark.parametrize(
    ("sampling", "temperature"),
    [({}, 1), ({"temperature": 0.7, "top_p": 0.8, "top_k": 20}, 0.7), ({"temperature": 0, "top_k": 0}, 1)],
)
def test_log_probs_are_after_temperature_and_not_renormalised(engine, policy, run, sampling, temperature):
    completions = run(sample(engine, count=3, **sampling))
    assert [(len(c.tokens), c.finish, c.weight_version) for c in completions] == [(12, "length", policy.version)] * 3
    assert max(policy.gap(completion, temperature) for completion in completions) < 1e-4
    assert len({tuple(c.tokens) for c in completions}) == (1 if sampling.get("temperature") == 0 else 3)


def test_each_request_gets_its_own_answers(engine, policy, run):
    asked = [Request([7, 8], [1, 2], Sampling(3)), Request([9], [3], Sampling(5, temperature=0.5))]
    first, second = run(engine.generate(asked))
    assert [len(completion.tokens) for completion in first + second] == [3, 3, 5]
    assert max(policy.gap(first[1], prompt=[7, 8]), policy.gap(second[0], 0.5, prompt=[9])) < 1e-4


def test_the_log_probs_of_a_judges_verdicts(engine, policy, run):
    (completion,) = run(sample(engine, 1, temperature=0, watched_token_ids=(17, 3)))
    expected = policy.forward(PROMPT).logits[0, -1].log_softmax(-1)[[17, 3]]
    assert completion.watched == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_groups_prompt_is_computed_once(engine, run, monkeypatch):
    post, cached = engine.link.client.post, []

    async def watch(path, **body):
        answers = await post(path, **body)
        cached.extend(answer["meta_info"]["cached_tokens"] for answer in answers)
        return answers

    monkeypatch.setattr(engine.link.client, "post", watch)
    run(sample(engine, count=4, prompt=list(range(100, 200))))
    assert cached == [0, 99, 99, 99, 99]


def test_only_the_tokens_that_were_asked_for_stop_a_response(engine, policy, run):
    stops = tuple(range(1, 256, 16))
    completions = run(sample(engine, 24, count=16, stop_token_ids=stops))
    for completion in completions:
        assert not set(completion.tokens[:-1]) & set(stops)
        assert (completion.finish == "stop") == (completion.tokens[-1] in stops)
        assert completion.finish == "stop" or len(completion.tokens) == 24
        assert policy.gap(completion) < 1e-4
    assert any(completion.finish == "stop" for completion in completions)
    assert any(set(completion.tokens[:-1]) & set(MODEL_EOS) for completion in completions)


def test_a_response_ends_with_the_context(engine, run):
    [completion] = run(sample(engine, 100, prompt=[5] * (CONTEXT - 10)))
    assert (completion.finish, len(completion.tokens)) == ("length", 8)


def assert_experts_are_the_routers(policy, completion):
    router_logits = policy.forward([*PROMPT, *completion.tokens[:-1]], output_router_logits=True).router_logits
    logits = torch.stack(router_logits, 1)
    chosen = logits.gather(-1, torch.from_numpy(completion.routed_experts).long())
    assert completion.routed_experts.shape == (*logits.shape[:2], 2)
    # Logits are compared, not indices, since a near tie may fall either way.
    torch.testing.assert_close(chosen.sort(descending=True).values, logits.topk(2).values, atol=1e-3, rtol=0)


def test_routed_experts_cover_the_prompt_even_from_the_prefix_cache(engine, policy, run):
    for completion in run(sample(engine, count=2)) + run(sample(engine, count=2, stop_token_ids=(1,))):
        assert_experts_are_the_routers(policy, completion)


def test_the_first_update_proves_that_the_server_took_every_tensor(engine, policy, run):
    run(assert_a_tensor_that_the_server_skips_is_named(engine, policy, "model.layers.1.mlp.gate.weight"))
    assert policy.gap(run(sample(engine))[0]) < 1e-4
    assert engine.peak_memory_gb() > peak_memory_gb() + 0.3


def test_dropping_any_one_tensor_from_an_update_is_named(engine, policy, run):
    run(assert_each_dropped_tensor_is_named(engine, policy))


def test_the_first_update_after_an_offload_is_proved_too(engine, policy, run, monkeypatch):
    monkeypatch.setattr(engine, "_can_offload", True)  # On a CPU, the server keeps the memory that it is told to free.
    run(engine.offload())
    run(engine.onload())
    run(assert_a_tensor_that_the_server_skips_is_named(engine, policy, "model.norm.weight"))
    assert policy.gap(run(sample(engine))[0]) < 1e-4


@pytest.mark.parametrize("mode", ["shared", "collective", "disk"])
def test_an_update_reaches_every_rank_and_drops_the_cache(engine, policy, run, mode, capfd):
    [stale] = run(sample(engine))
    run(policy.update(engine, mode))
    [fresh] = run(sample(engine))
    assert policy.gap(stale) > 1e-2
    assert policy.gap(fresh) < 1e-4
    assert fresh.weight_version == run(engine.health()) == policy.version
    assert not re.search("error|traceback|exception|cuda|oom", "".join(capfd.readouterr()), re.IGNORECASE)


def test_an_update_waits_for_running_requests_and_holds_new_ones(engine, policy, run):
    async def scenario():
        running = await start_long_generation(engine)
        beginning = asyncio.create_task(engine.begin_update())
        await asyncio.sleep(0.3)
        assert not beginning.done()
        await engine.abort()
        await beginning
        for partial in await running:
            assert (partial.finish, partial.weight_version) == ("abort", policy.version)
            assert 0 < len(partial.tokens) < LONG
            assert policy.gap(partial) < 1e-3
            assert_experts_are_the_routers(policy, partial)

        held = asyncio.create_task(sample(engine))
        await engine.begin_update()
        policy.train()
        await policy.send(engine)
        assert await engine.health() == policy.version - 1
        assert not held.done()
        await engine.finish_update(policy.version)
        [completion] = await held
        assert completion.weight_version == policy.version
        assert policy.gap(completion) < 1e-4

    run(scenario())


def test_abort_reaches_requests_that_are_held_or_still_on_their_way(engine, policy, run):
    async def abort_at_once():
        task = asyncio.create_task(sample(engine, LONG, count=8))
        await asyncio.sleep(0.001)
        await engine.abort()
        return await task

    assert {completion.finish for completion in run(abort_at_once())} == {"abort"}
    run(engine.begin_update())
    assert {(completion.finish, len(completion.tokens)) for completion in run(abort_at_once())} == {("abort", 0)}
    run(engine.finish_update(policy.version))


def test_a_cancelled_call_frees_the_server_and_spares_the_others(engine, policy, run):
    async def scenario():
        task = await start_long_generation(engine)
        other = asyncio.create_task(sample(engine, 60))
        task.cancel()
        [completion] = await other
        assert (completion.finish, len(completion.tokens)) == ("length", 60)
        await asyncio.wait_for(engine.begin_update(), 10)
        await engine.finish_update(policy.version)

    run(scenario())


def test_a_failed_load_is_reported_and_the_server_lives_on(engine, policy, run):
    run(engine.begin_update())
    with pytest.raises(RelaxError, match="cannot see /nowhere"):
        run(engine.load_weights(DiskBucket((Entry("w", torch.float32, (1,), 0),), "/nowhere")))
    run(policy.update(engine))
    assert policy.gap(run(sample(engine))[0]) < 1e-4


def test_offloading_on_the_cpu_keeps_the_weights(engine, policy, run):
    run(engine.offload())
    run(engine.onload())
    assert policy.gap(run(sample(engine))[0]) < 1e-4


def test_the_server_is_private(engine):
    server = engine.link.server
    assert requests.get(f"{server.url}/model_info", timeout=30).status_code == 401
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    listeners = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert set(listeners) == {"127.0.0.1"}
    for process in processes:
        for listing in ("cmdline", "environ"):
            assert server.key.encode() not in Path(f"/proc/{process.pid}/{listing}").read_bytes()


def test_a_server_that_dies_fails_its_requests_and_its_health_check(engine, run):
    """This ends the shared server, so it comes last."""

    async def scenario():
        task = await start_long_generation(engine)
        psutil.Process(engine.link.server.pid).kill()
        with pytest.raises(RelaxError, match=r"died while serving \(signal 9\)"):
            await task
        with pytest.raises(RelaxError, match="died while serving"):
            await engine.health()

    run(scenario())
    assert not engine.link.server.folder.exists()
