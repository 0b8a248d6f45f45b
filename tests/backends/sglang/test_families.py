"""Models that SGLang holds otherwise than transformers does."""

import asyncio

import pytest
import torch

from relax.backends.sglang.engine import SGLangEngine
from tests.backends.sglang.helpers import Policy, require_sglang, sample, send, settings_for
from tests.backends.torch.helpers import make_trainer
from tests.tiny import GLM, save_tiny_model

pytestmark = pytest.mark.cluster


def test_a_routers_bias_reaches_the_server(tmp_path):
    require_sglang()
    model = save_tiny_model(tmp_path / "model", "glm4_moe", **GLM)
    trainer, policy = make_trainer(model), Policy(model, tmp_path)
    for each in (trainer.model, policy.model):
        each.get_buffer("model.layers.1.mlp.gate.e_score_correction_bias").copy_(torch.tensor([9.0, 0, 0, 9]))

    async def gaps():
        engine = SGLangEngine(settings_for(model), 0)
        try:
            [before] = await sample(engine)
            await engine.begin_update()
            await send(engine, trainer.named_weights(), tmp_path)
            await engine.finish_update(1)
            return policy.gap(before), policy.gap((await sample(engine))[0])
        finally:
            await engine.close()

    before, after = asyncio.run(gaps())
    assert after < 1e-4 < 1e-3 < before
