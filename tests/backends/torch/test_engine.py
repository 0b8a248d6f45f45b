import asyncio
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from relax.backends.protocols import Request, Sampling
from relax.backends.torch.engine import TorchEngine
from relax.backends.torch.sampling import sample
from relax.config.settings import Settings
from relax.errors import IncompleteWeights
from relax.sample import Trajectory
from tests.backends.torch.helpers import make_trainer, padded_scores, random_batch, stock_model, update
from tests.tiny import GLM, save_tiny_model

STOPS = tuple(range(20))  # Many, so that responses end at different lengths.


@dataclass
class HandedOver:
    weights: list

    def tensors(self, device):
        return self.weights


def make_engine(model, gpus=0, **settings):
    return TorchEngine(Settings(hf_checkpoint=model, **settings), gpus)


def requests(length=24, **sampling):
    sampling = Sampling(length, **({"stop_token_ids": STOPS} | sampling))
    return [Request([9, 8, 7, *range(30, 31 + 6 * n)], [10 * n + i for i in range(4)], sampling) for n in range(3)]


def trajectories(asked, groups):
    return [
        Trajectory(
            np.concatenate([request.tokens, c.tokens]),
            len(request.tokens) + np.arange(len(c.tokens)),
            {"rollout_log_probs": c.log_probs},
            c.routed_experts,
        )
        for request, group in zip(asked, groups, strict=True)
        for c in group
    ]


def gap(batch, log_probs):
    return max(
        np.abs(t.fields["rollout_log_probs"] - np.asarray(lp)).max() for t, lp in zip(batch, log_probs, strict=True)
    )


@torch.no_grad()
def stock_gap(folder, batch, temperature=1.0):
    return gap(batch, padded_scores(stock_model(folder), batch, temperature)[0])


def tokens(groups):
    return [c.tokens.tolist() for group in groups for c in group]


async def sync(engine, weights, version):
    await engine.begin_update()
    await engine.load_weights(HandedOver(list(weights)))
    await engine.finish_update(version)


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("llama", {}),
        ("qwen3_moe", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 8}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_log_probs_match_transformers(tmp_path, model_type, shape):
    folder, asked = save_tiny_model(tmp_path, model_type, **shape), requests(temperature=0.7)
    groups = asyncio.run(make_engine(folder).generate(asked))
    assert stock_gap(folder, trajectories(asked, groups), 0.7) < 1e-4
    assert {c.finish for group in groups for c in group} == {"stop", "length"}
    for c in (c for group in groups for c in group):
        assert [token in STOPS for token in c.tokens] == [False] * (len(c.tokens) - 1) + [c.finish == "stop"]
        assert c.finish == "stop" or len(c.tokens) == 24


def test_greedy_matches_generate(tiny_model):
    asked = requests(temperature=0, stop_token_ids=())
    prompt = torch.tensor([asked[1].tokens])
    expected = stock_model(tiny_model).generate(prompt, max_new_tokens=24, do_sample=False, eos_token_id=None)
    assert tokens(asyncio.run(make_engine(tiny_model).generate(asked)))[4] == expected[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("limit", [{"engine_max_running_samples": 3}, {"engine_max_cache_gb": 1e-4}, {}], ids=str)
def test_a_sample_depends_on_its_seed_and_not_on_its_company(tiny_model, limit):
    async def staggered(engine):
        calls = []
        for request in requests():
            calls.append(asyncio.create_task(engine.generate([request])))
            await asyncio.sleep(0.005)
        return [group for (group,) in await asyncio.gather(*calls)]

    together = asyncio.run(make_engine(tiny_model).generate(requests()))
    apart = asyncio.run(staggered(make_engine(tiny_model, **limit)))
    assert tokens(apart) == tokens(together)
    assert stock_gap(tiny_model, trajectories(requests(), apart)) < 1e-4


def test_a_prompt_is_read_once_for_its_group(tiny_model):
    engine, widths = make_engine(tiny_model, dtype="bfloat16"), []  # In bf16, the norm is called as a module.
    engine.model.model.norm.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[-2]))
    asyncio.run(engine.generate([Request(list(range(50)), list(range(8)), Sampling(3))]))
    assert widths == [50, 8, 8]


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_engine_follows_the_trainer_through_updates(tiny_model, temperature):
    """The same prompts come again after each update, so anything cached from old weights would show."""
    trainer, engine = make_trainer(tiny_model, rollout_temperature=temperature), make_engine(tiny_model)
    asked = requests(temperature=temperature)

    async def rounds():
        for version in (1, 2, 3):
            stale = trajectories(asked, await engine.generate(asked))
            update(trainer, random_batch(version), 1e-2)
            assert gap(stale, trainer.log_probs(stale)) > 0.1
            await sync(engine, trainer.named_weights(), version)
            groups = await engine.generate(asked)
            batch = trajectories(asked, groups)
            assert gap(batch, trainer.log_probs(batch)) < 1e-4
            assert {c.weight_version for group in groups for c in group} == {version}

    asyncio.run(rounds())
    assert "lm_head.weight" in engine.model.state_dict()
    torch.testing.assert_close(engine.model.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_dropping_any_one_tensor_from_an_update_is_named(tmp_path, lora_rank):
    model = save_tiny_model(tmp_path, "glm4_moe", **GLM)
    weights = list(make_trainer(model, lora_rank=lora_rank).named_weights())
    assert lora_rank or "model.layers.1.mlp.gate.e_score_correction_bias" in dict(weights)

    async def drop_each():
        engine = make_engine(model, lora_rank=lora_rank)
        for dropped, _ in weights:
            with pytest.raises(IncompleteWeights, match=rf"lacks 1 tensors .*\({dropped.partition('.lora_')[0]}"):
                await sync(engine, [weight for weight in weights if weight[0] != dropped], 0)
            await sync(engine, weights, 0)

    asyncio.run(drop_each())


def test_an_update_holds_new_requests_and_abort_returns_partial_ones(tiny_model):
    engine, asked = make_engine(tiny_model), requests(480, stop_token_ids=())

    async def scenario():
        running, started = asyncio.create_task(engine.generate(asked)), []
        engine.model.lm_head.register_forward_hook(lambda *_: started.append(1))
        while not started:
            await asyncio.sleep(0.001)
        await asyncio.gather(engine.begin_update(), engine.abort())
        held = asyncio.create_task(engine.generate(requests(2)))
        await asyncio.sleep(0.1)
        assert not held.done()
        await sync(engine, engine.model.named_parameters(), 5)
        return await running, await held

    aborted, later = asyncio.run(scenario())
    assert {(c.finish, c.weight_version) for group in aborted for c in group} == {("abort", 0)}
    assert stock_gap(tiny_model, trajectories(asked, aborted)) < 1e-4
    assert later[0][0].weight_version == 5


def test_a_failed_pass_fails_its_call_and_the_engine_goes_on(tiny_model):
    engine = make_engine(tiny_model)
    with pytest.raises(IndexError):
        asyncio.run(engine.generate([Request([9999], [0], Sampling(2))]))
    assert len(tokens(asyncio.run(engine.generate(requests())))) == 12


def test_routing_replay_uses_the_engines_experts(tmp_path):
    folder, asked = save_tiny_model(tmp_path, "qwen3_moe"), requests()
    batch = trajectories(asked, asyncio.run(make_engine(folder, use_rollout_routing_replay=True).generate(asked)))
    trainer = make_trainer(folder, use_rollout_routing_replay=True)
    assert all(t.routed_experts.shape == (len(t.tokens) - 1, 2, 2) for t in batch)
    assert gap(batch, trainer.log_probs(batch)) < 1e-4
    for t in batch:
        t.routed_experts = (t.routed_experts + 1) % 4
    assert gap(batch, trainer.log_probs(batch)) > 1e-2


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1.0), (5, 1.0), (-1, 0.6), (-1, 0.99), (20, 0.7)])
def test_sampling_follows_the_distribution_of_transformers(top_k, top_p):
    logits, count = torch.randn(1, 600, generator=torch.Generator().manual_seed(0)), 8000
    tempered = expected = TemperatureLogitsWarper(0.8)(None, logits)
    expected = TopKLogitsWarper(top_k)(None, expected) if top_k > 0 else expected
    expected = TopPLogitsWarper(top_p)(None, expected).softmax(-1)[0]
    options = torch.tensor([0.8, top_p, top_k]).expand(count, -1)
    drawn, log_probs = sample(logits.expand(count, -1), options, torch.linspace(0, 1, count))
    torch.testing.assert_close(drawn.bincount(minlength=600) / count, expected, atol=2 / count, rtol=0)
    assert (expected[drawn] > 0).all()
    torch.testing.assert_close(log_probs, tempered.log_softmax(-1)[0, drawn])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.2)])
def test_log_probs_on_a_gpu_after_an_offload(tiny_model, dtype, tolerance):
    async def scenario(engine):
        await engine.offload()
        await engine.onload()
        return await engine.generate(requests())

    groups = asyncio.run(scenario(make_engine(tiny_model, 1, dtype=dtype)))
    assert stock_gap(tiny_model, trajectories(requests(), groups)) < tolerance
