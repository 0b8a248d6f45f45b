"""GRPO through `relax train`, for the pairs of trainer and engine besides torch with torch."""

import json
import re

import pytest
import torch

from tests import forked
from tests.backends.sglang.helpers import require_sglang
from tests.families import save_family, stock_class

pytestmark = pytest.mark.cluster

STEPS = 4
LIMIT = 1e-3
REWARD = """
def letters(args, sample, **kwargs):
    return sum(character.isalpha() for character in sample.response) / 16
"""
MEGATRON, SGLANG = "--train-backend megatron", "--rollout-backend sglang"
REPLAY, LORA = "--use-rollout-routing-replay", "--lora-rank 4 --lr 1e-2"
PAIRS = {
    "megatron-tp2-sglang": ("glm4_moe_lite", f"{MEGATRON} --tensor-model-parallel-size 2 {SGLANG} {REPLAY}"),
    "torch-sglang": ("qwen3_moe", f"{SGLANG} {REPLAY} --weight-sync collective --in-process"),
    "megatron-pp2-lora-torch": ("qwen3_5_moe", f"{MEGATRON} --pipeline-model-parallel-size 2 {REPLAY} {LORA}"),
}


def relax(folder, arguments):
    result = forked.relax(*arguments.split(), cwd=folder)
    assert result.returncode == 0, result.stderr
    return result


def train(folder, family, flags, **changes):
    """Returns the metrics of each step, and the log."""
    save_family(folder / "model", family, **changes)
    (folder / "reward.py").write_text(REWARD)
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": f"Count to {i}:"}) + "\n" for i in range(16)))
    result = relax(
        folder,
        f"train --hf-checkpoint model --prompt-data data.jsonl --custom-rm-path reward.py:letters --run-dir run "
        f"--num-rollout {STEPS} --rollout-batch-size 4 --n-samples-per-prompt 4 --rollout-max-response-len 16 "
        f"--rollout-temperature 0.8 --lr 2e-3 --save-hf trained {flags}",
    )
    return [
        json.loads(line) for line in relax(folder, "metrics run").stdout.splitlines()
    ], result.stdout + result.stderr


def drift_per_step(folder):
    """How far an engine that missed one update would be out, on average, according to transformers."""
    tokens = torch.arange(32, 96)[None]
    with torch.no_grad():
        before, after = (
            stock_class(folder / name).from_pretrained(folder / name)(tokens).logits.log_softmax(-1)
            for name in ("model", "trained")
        )
    return (after - before).abs().mean().item() / STEPS


@pytest.mark.parametrize("pair", PAIRS)
def test_the_engine_samples_from_the_trainers_weights(tmp_path, monkeypatch, pair):
    if "sglang" in pair:
        require_sglang()
    if "megatron" in pair:
        pytest.importorskip("megatron")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    steps, log = train(tmp_path, *PAIRS[pair])

    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert all(step["grad_norm"] > 0 for step in steps)
    assert drift_per_step(tmp_path) > 20 * LIMIT
    assert max(step["logprob_gap_max"] for step in steps) < LIMIT
    assert not re.findall(r"(?im)^.*(?:error|traceback|exception|cuda|oom).*$", log.replace(str(tmp_path), ""))
    assert len(re.findall(r"(?im)^.*step\s+[0-9]", log)) == STEPS
