"""The branches that only a GPU takes. Run them with `pytest -m gpu tests/backends/megatron`."""

import importlib.util

import numpy as np
import pytest
import torch

from relax.config.settings import Settings
from tests.backends.megatron.expected import TRAINING, assert_trains_alike, distance, from_transformers, run, updates
from tests.backends.megatron.ranks import calls, gpu_bytes, layout, weights
from tests.backends.torch.helpers import make_trainer, random_batch

pytestmark = pytest.mark.gpu

FUSED = {"moe_grouped_gemm": True, "moe_permute_fusion": True, "moe_router_dtype": "fp32"}
CASES = {
    "one-gpu": ("qwen3", layout(recompute_granularity="full")),
    "one-gpu-experts": ("moe", layout(optimizer_cpu_offload=True, **FUSED)),
    "tp2": ("qwen2", layout(tp=2, sequence_parallel=True)),
    "pp2": ("llama", layout(pp=2)),
    "dp2": ("llama", layout(ranks=2)),
    "cp2": ("llama", layout(cp=2)),
    "ep2": ("moe", layout(ep=2, **FUSED)),
}


def on_gpus(options, implementation="auto"):
    ranks = options.get("ranks") or Settings(**options).model_parallel_ranks
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    if implementation == "transformer_engine" and not importlib.util.find_spec(implementation):
        pytest.skip("needs Transformer Engine")
    return options | {"gpus": True, "transformer_impl": implementation}


@pytest.mark.parametrize("case", CASES)
def test_float32_over_nccl_agrees_with_the_cpu(models, case):
    name, options = CASES[case]
    assert_trains_alike(models(name), dtype="float32", **on_gpus(options, "local"))


@pytest.mark.parametrize("implementation", ["local", "transformer_engine"])
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_is_about_as_near_to_float32_as_the_torch_trainers(models, case, implementation):
    name, options = CASES[case]
    ranks = run(models(name), updates(random_batch()), dtype="bfloat16", **on_gpus(options, implementation))
    peer = calls(make_trainer(models(name), dtype="bfloat16", **TRAINING), updates(random_batch()))
    exact, _ = from_transformers(models(name))
    for results in ranks:
        for update, other, (_, norm, log_probs, _, change) in zip(results, peer, exact, strict=True):
            ours, theirs = (np.abs(np.concatenate(u.log_probs) - log_probs).mean() for u in (update, other))
            assert ours < 2 * theirs
            np.testing.assert_allclose([update.grad_norm, update.weight_update_ratio], [norm, change], rtol=0.1)


@pytest.mark.parametrize("implementation", ["local", "transformer_engine"])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["mistral", "qwen3_5_moe", "glm4_moe", "deepseek_v3", "gpt_oss"])
def test_a_family_in_bfloat16(models, families, family, lora_rank, implementation):
    steps, options = updates(random_batch(), 1), {"lora_rank": lora_rank}
    [[found]] = run(families(family), steps, dtype="bfloat16", **on_gpus(options | FUSED, implementation))
    [[exact]] = run(families(family), steps, **options)
    assert np.median(np.abs(np.concatenate(found.log_probs) - np.concatenate(exact.log_probs))) < 0.05
    assert found.grad_norm == pytest.approx(exact.grad_norm, rel=0.15)


def test_offloading_gives_the_memory_back_and_a_checkpoint_resumes_on_the_cpu(models, tmp_path):
    offloaded = [("offload",), gpu_bytes, weights, ("save", tmp_path), ("onload",), weights]
    steps = [*updates(random_batch(), 1), weights, gpu_bytes, *offloaded, *updates(random_batch(), 1)]
    _, before, full, _, emptied, meanwhile, _, _, after, update = run(models("moe"), steps, **on_gpus(layout()))[0]
    assert full - emptied >= 18 * sum(tensor.numel() for tensor in before.values())
    assert distance(meanwhile, before) == distance(after, before) == 0
    _, loaded, again = run(models("moe"), [("load", tmp_path), weights, *updates(random_batch(), 1)], dtype="bfloat16")[
        0
    ]
    assert distance(loaded, before) == 0
    assert again.weight_update_ratio == pytest.approx(update.weight_update_ratio, rel=0.05)
