"""Every family against transformers with AdamW, on one rank and under each kind of parallelism."""

import numpy as np
import pytest
import torch

from tests.backends.megatron.expected import distance, from_transformers, run, updates
from tests.backends.megatron.ranks import layout, weights
from tests.backends.torch.helpers import padded_scores, random_batch
from tests.families import FAMILIES, WITH_EXPERTS, bits, save_family, stock_class, stored

pytestmark = pytest.mark.usefixtures("models")

TOLERANCE = 1e-5


def assert_as_transformers(folder, results, found):
    steps, final = from_transformers(folder)
    for update, (loss, norm, log_probs, *_) in zip(results, steps[-len(results) :], strict=True):
        np.testing.assert_allclose(np.concatenate(update.log_probs), log_probs, rtol=0, atol=TOLERANCE)
        np.testing.assert_allclose([update.loss, update.grad_norm], [loss, norm], rtol=1e-4)
    assert distance({name: found[name] for name in final}, final) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_in_transformers(families, tmp_path, family):
    folder, batch, ep = families(family), random_batch(), 2 if family in WITH_EXPERTS else 1
    alone = [("log_probs", [trajectory]) for trajectory in batch]
    steps = [*alone, *updates(batch, 1), ("save", tmp_path / "one"), *updates(batch, 2), weights]
    *unpacked, first, _, second, third, found = run(folder, steps)[0]
    assert_as_transformers(folder, [first, second, third], found)
    np.testing.assert_allclose(np.hstack(unpacked)[0], np.concatenate(first.log_probs), rtol=0, atol=TOLERANCE)

    for options in (layout(tp=2, ep=ep, etp=1), layout(pp=2, cp=2, ep=ep, recompute_granularity="full")):
        resumed = [("load", tmp_path / "one"), *updates(batch, 2), weights]
        for results in run(folder, [("save", tmp_path / "same"), *updates(batch), weights, *resumed], **options):
            assert_as_transformers(folder, results[1:4], results[4])
            assert_as_transformers(folder, results[6:8], results[8])
        assert bits(stored(tmp_path / "same" / "model")) == bits(stored(folder))


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen3_5_text", {"tie_word_embeddings": True}, layout(tp=2, cp=2, sequence_parallel=True)),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [0], "linear_conv_kernel_dim": 2}, layout(tp=2)),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}, layout(tp=2)),
        ("glm4_moe", {"n_shared_experts": 2, "num_experts_per_tok": 1, "use_qk_norm": False}, layout()),
        ("gpt_oss", {}, layout(tp=2, max_tokens_per_gpu=1000)),
    ],
)
def test_the_options_of_a_config(tmp_path, family, changes, options):
    folder = save_family(tmp_path, family, **changes)
    *results, found = run(folder, [*updates(random_batch()), weights], **options)[0]
    assert_as_transformers(folder, results, found)


@pytest.mark.parametrize(
    ("family", "kv_heads", "options"),
    [
        ("qwen3_5_moe_text", 2, layout(tp=4, ep=4, etp=1)),  # As published scripts split Qwen3.5-35B-A3B.
        ("qwen3_5_text", 1, layout(tp=2, cp=2, recompute_granularity="full")),
        ("gpt_oss", 1, layout(tp=2)),
    ],
)
def test_ranks_may_share_a_key_value_head(tmp_path, family, kv_heads, options):
    """Between them, these have gates, norms of queries and keys, biases and sinks."""
    folder = save_family(tmp_path / "source", family, num_attention_heads=4 * kv_heads, num_key_value_heads=kv_heads)
    batch = random_batch()
    run(folder, [*updates(batch, 1), ("save", tmp_path / "1")])
    steps = [("save", tmp_path / "0"), *updates(batch), weights, ("load", tmp_path / "1"), *updates(batch, 1)]
    for results in run(folder, [*steps, ("save", tmp_path / "2")], **options):
        assert_as_transformers(folder, results[1:4], results[4])
    assert bits(stored(tmp_path / "0" / "model")) == bits(stored(folder))
    _, last, found = run(folder, [("load", tmp_path / "2"), *updates(batch, 1), weights])[0]
    assert_as_transformers(folder, [last], found)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3", "gpt_oss"])
def test_bfloat16_is_as_near_to_float32_as_in_transformers_and_resumes_exactly(families, tmp_path, family):
    folder, batch = families(family), random_batch()
    rest = [*updates(batch, 1), weights]
    steps = [*updates(batch, 1), ("save", tmp_path), *rest, ("load", tmp_path), *rest]
    first, _, _, unbroken, _, _, resumed = run(folder, steps, dtype="bfloat16", **layout(tp=2, ep=2, etp=1))[0]
    exact = from_transformers(folder)[0][0][2]
    stock = stock_class(folder).from_pretrained(folder, dtype=torch.bfloat16)
    theirs = torch.cat(padded_scores(stock, batch, 0.7)[0]).detach().float().numpy()
    assert np.median(np.abs(np.concatenate(first.log_probs) - exact)) < 1.5 * np.median(np.abs(theirs - exact))
    assert bits(resumed) == bits(unbroken)
