"""The branches that need GPUs, and SGLang's GPU build in this interpreter."""

import asyncio

import pytest
import torch

from relax.backends.sglang.engine import SGLangEngine
from tests.backends.sglang.helpers import PROMPT, Policy, require_sglang, sample, settings_for
from tests.tiny import save_tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.cluster]

# The GPU kernels need wider heads than the tiny model's, and bfloat16.
SHAPE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "initializer_range": 0.05}
BFLOAT16_GAP = 0.15


def start(folder, gpus, **overrides):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    require_sglang(gpus)
    flags = {"mem-fraction-static": ["0.4"]}
    return SGLangEngine(settings_for(folder, sglang_args=flags, **overrides), gpus)


async def assert_follows_an_update(engine, policy):
    stale = await sample(engine, 32, count=4)
    await engine.offload()
    await engine.onload()
    await policy.update(engine)
    fresh = await sample(engine, 32, count=4)
    assert max(map(policy.gap, fresh)) < BFLOAT16_GAP < max(map(policy.gap, stale))
    return fresh


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_colocated_engine_frees_its_memory_and_takes_weights_by_ipc(tmp_path, gpus):
    folder = save_tiny_model(tmp_path / "model", "qwen3", **SHAPE)

    async def scenario():
        engine = start(folder, gpus, colocate=True)
        try:
            await assert_follows_an_update(engine, Policy(folder, tmp_path, "cuda:0"))
            free, total = torch.cuda.mem_get_info(0)
            await engine.offload()
            assert torch.cuda.mem_get_info(0)[0] - free > 0.2 * total
        finally:
            await engine.close()

    asyncio.run(scenario())


def test_an_engine_on_another_gpu_takes_experts_over_nccl_and_reports_its_routing(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    shape = SHAPE | {"moe_intermediate_size": 128, "tie_word_embeddings": False}
    folder = save_tiny_model(tmp_path / "model", "qwen3_moe", num_experts_per_tok=4, **shape)

    async def scenario():
        engine = start(folder, 1, use_rollout_routing_replay=True)
        try:
            # Every token goes to all four experts, so rounding cannot change the routing.
            for completion in await assert_follows_an_update(engine, Policy(folder, tmp_path, "cuda:1")):
                assert completion.routed_experts.shape == (len(PROMPT) + 31, 2, 4)
                assert (completion.routed_experts.sum(-1) == 0 + 1 + 2 + 3).all()
        finally:
            await engine.close()

    asyncio.run(scenario())
