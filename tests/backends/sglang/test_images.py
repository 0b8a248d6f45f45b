"""A real server with a tiny Qwen3-VL, against the torch trainer."""

import asyncio
import base64

import pytest

from relax.backends.learner import Learner
from relax.backends.protocols import Rank
from relax.backends.sglang.engine import SGLangEngine
from relax.rollout.episodes import to_batch
from tests.backends.sglang.helpers import require_sglang, send
from tests.runs import plan_of, write_rows
from tests.tiny import picture, save_tiny_vision_model

pytestmark = pytest.mark.cluster


def test_the_server_sees_the_images_that_the_trainer_does_also_after_an_update(tmp_path):
    require_sglang()
    files = [picture("red"), picture("blue"), picture("green", (40, 130), "JPEG")]
    rows = [{"prompt": "<image>What is it?", "images": base64.b64encode(file).decode()} for file in files]
    options = {"rollout_backend": "sglang", "multimodal_keys": {"image": "images"}, "n_samples_per_prompt": 2}
    model = save_tiny_vision_model(tmp_path / "model", "qwen3_vl")
    plan = plan_of(hf_checkpoint=model, prompt_data=write_rows(tmp_path / "rows.jsonl", rows), lr=1e-2, **options)
    learner = Learner(plan.settings, Rank())

    async def gaps():
        engine, found = SGLangEngine(plan.settings, 0), []
        try:
            for step in (1, 2):
                groups = await plan.task.training_episodes(engine.generate).run(dict(enumerate(plan.prompts)))
                for sample in (sample for group in groups for sample in group):
                    sample.reward = sample.index % 2
                found.append(learner.train(to_batch(groups, step - 1), step).metrics["logprob_gap_max"])
                await engine.begin_update()
                await send(engine, learner.policy.named_weights(), tmp_path)
                await engine.finish_update(step)
        finally:
            await engine.close()
        return found

    assert max(asyncio.run(gaps())) < 1e-3
