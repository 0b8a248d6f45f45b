import math
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from relax.errors import UsageError
from tests.backends.megatron.expected import distance, from_transformers, run, updates
from tests.backends.megatron.ranks import layout, on_ranks, tokens_computed, weights, weights_while_offloaded
from tests.backends.torch.helpers import padded_scores, random_batch, stock_model


def stock_log_probs(folder, batch):
    return torch.cat(padded_scores(stock_model(folder), batch, 0.7)[0]).detach()


def test_a_gradient_that_is_not_finite_on_one_rank_changes_nothing_on_any(models):
    batch, poisoned = random_batch(), random_batch()
    poisoned[0].fields["advantages"][0] = np.inf
    steps = [*updates(batch, 1), *updates(poisoned, 1), *updates(batch, 2), weights]
    for _, skipped, *_, found in run(models("moe"), steps, **layout(ep=2)):
        assert not math.isfinite(skipped.grad_norm)
        assert skipped.weight_update_ratio == 0
        assert distance(found, from_transformers(models("moe"))[1]) < 1e-5


def test_the_reference_is_its_own_model_through_updates_and_a_resume(models, tmp_path):
    batch = random_batch()
    steps = [*updates(batch, 1), ("save", tmp_path), ("load", tmp_path), ("log_probs", batch, {"reference": True})]
    for results in run(models("llama"), steps, use_kl_loss=True, ref_load=models("qwen2"), **layout(pp=2)):
        np.testing.assert_allclose(np.concatenate(results[-1]), stock_log_probs(models("qwen2"), batch), atol=2e-5)


def test_a_trajectory_without_targets_and_an_empty_batch(models):
    batch = random_batch()[:2]
    idle = replace(batch[0], targets=batch[0].targets[:0])
    found, nothing = run(models("llama"), [("log_probs", [batch[0], idle, batch[1]]), ("log_probs", [])], ranks=2)[0]
    assert ([len(values) for values in found], nothing) == ([len(batch[0].targets), 0, len(batch[1].targets)], [])
    np.testing.assert_allclose(np.concatenate(found), stock_log_probs(models("llama"), batch), atol=2e-5)


def test_bfloat16_keeps_steps_that_are_too_small_for_its_weights(models):
    """At 1e-6 a step is under a hundredth of the gap between two bfloat16 values near 0.1."""
    batch = random_batch()
    ((name, *arguments, _),) = updates(batch, 1)
    update, found = run(models("llama"), [(name, *arguments, 1e-6), weights], dtype="bfloat16", **layout(tp=2))[0]
    _, norm, log_probs, _, change = from_transformers(models("llama"))[0][0]
    assert {tensor.dtype for tensor in found.values()} == {torch.bfloat16}
    np.testing.assert_allclose(np.concatenate(update.log_probs), log_probs, atol=0.15)
    np.testing.assert_allclose([update.grad_norm, update.weight_update_ratio], [norm, change / 1000], rtol=0.05)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloading_frees_the_memory_and_loses_nothing(models, tmp_path, dtype):
    first, rest = [*updates(random_batch(), 1), weights], [*updates(random_batch(), 2), weights]
    offloaded = [weights_while_offloaded, ("save", tmp_path), ("onload",)]
    steps = [*first, *offloaded, *rest, ("load", tmp_path), *rest]
    _, before, (held, meanwhile), _, _, _, _, after, *_, again = run(
        models("moe"), steps, dtype=dtype, use_kl_loss=True, **layout(ep=2)
    )[0]
    assert (held, distance(meanwhile, before), distance(again, after)) == (0, 0, 0)
    assert distance(after, from_transformers(models("moe"))[1]) < (1e-5 if dtype == "float32" else 1e-2)


def test_a_shared_prefix_is_computed_once(models):
    batch = random_batch()
    distinct = {tuple(t.tokens[: end + 1]) for t in batch for end in range(t.targets[-1])}
    assert on_ranks(tokens_computed, batch, hf_checkpoint=models("llama"), **layout(tp=2)) == [len(distinct)] * 2


def test_a_layout_is_refused_before_any_rank_waits_for_another(models):
    with pytest.raises(UsageError, match="does not divide the 3 layers"):
        run(models("qwen3"), [], **layout(pp=2))


def test_a_healthy_rank_logs_one_line_and_leaves_torch_as_it_was(models):
    program = """
import logging, sys, torch
from relax.backends.megatron.trainer import MegatronTrainer
from relax.backends.protocols import Rank
from relax.config.settings import Settings
from tests.backends.megatron.expected import updates
from tests.backends.torch.helpers import random_batch
logging.basicConfig(level=logging.INFO, format="%(message)s")
trainer = MegatronTrainer(Settings(hf_checkpoint=sys.argv[1], use_kl_loss=True), Rank())
trainer.update(*updates(random_batch())[0][1:])
assert torch.nn.Parameter(torch.zeros(1)).type() == "torch.FloatTensor"
"""
    done = subprocess.run([sys.executable, "-c", program, models("moe")], capture_output=True, text=True, check=True)
    assert not re.search("error|traceback|exception|CUDA|OOM", done.stdout + done.stderr, re.IGNORECASE)
    assert [line for line in done.stderr.splitlines() if "gloo" not in line.lower()] == [
        "Megatron, local layers, on 1 rank: TP 1 x PP 1 x CP 1 x DP 1; experts at TP 1 x EP 1 x DP 1"
    ]


def test_a_missing_extra_gives_its_install_command():
    program = "import sys; sys.modules['megatron'] = None; import relax.backends.megatron.core"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs megatron-core. Install it with: pip install 'relax-rl[megatron]'" in done.stderr
