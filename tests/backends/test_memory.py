"""The default token budget, how passes are cut, and what a trainer and an engine on one device hold."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from relax.backends import learner, sizes
from relax.backends.models import load_config
from relax.backends.packing import split
from relax.backends.protocols import Rank, Request, Sampling
from relax.backends.sync import describe_receiver
from relax.backends.sync.zero_copy import ZeroCopySender, can_share
from relax.backends.torch import budget
from relax.backends.torch.triton.products import stacked
from relax.config.settings import Settings
from tests.backends.torch.helpers import make_trainer, random_batch, stock_model, update
from tests.backends.torch.test_engine import gap, trajectories
from tests.backends.torch.test_trainer import gradients, stock_gradients
from tests.backends.torch.triton.helpers import DEVICE, triton_engine, triton_trainer
from tests.tiny import save_tiny_model

QWEN3_4B = load_config(str(Path(__file__).parents[2] / "scripts/models/qwen3-4B.json"))
H100 = 81_559 * 2**20


def test_the_budget_follows_the_free_memory_and_recomputes_only_when_a_sequence_needs_it():
    free = H100 - 18 * 4.02e9 - 1.6e9  # After the weights, gradients and Adam, and two CUDA contexts.
    assert budget.plan_budget(QWEN3_4B, free, 2, 600, None) == (768, False)
    assert budget.plan_budget(QWEN3_4B, free, 2, 1280, None) == (8192, True)
    assert budget.plan_budget(QWEN3_4B, free, 2, 1280, False) == (768, False)
    assert budget.plan_budget(QWEN3_4B, 10 * H100, 2, 1280, None) == (32_768, False)
    assert budget.plan_budget(QWEN3_4B, 0, 2, 1280, None) == (256, True)


def test_the_estimate_of_activations_covers_what_the_layers_keep(tmp_path, monkeypatch):
    monkeypatch.setattr("relax.backends.torch.triton.trial.find_fault", lambda *_: None)
    folder, batch = save_tiny_model(tmp_path, "qwen3", intermediate_size=192), random_batch()[:1]
    for kernels, factor in (("triton", 1), ("torch", 2)):
        trainer, kept = triton_trainer(folder, kernels=kernels, dtype="bfloat16"), {}

        def keep(tensor, kept=kept):
            if tensor.shape[-1:] != (258,):
                kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer._policy(batch)
        weights = {parameter.untyped_storage().data_ptr() for parameter in trainer.model.parameters()}
        held = sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)
        estimate = 2 * factor * len(batch[0].tokens) * sizes.activation_values(trainer.model.config, recompute=False)
        assert estimate / 2 < held < estimate


def test_a_trainer_with_little_free_memory_recomputes_small_passes_to_the_same_gradient(tiny_model, monkeypatch):
    monkeypatch.setattr(budget, "free_bytes", lambda _: 1000)
    monkeypatch.setattr(budget, "FEWEST_TOKENS", 128)
    trainer, widths = make_trainer(tiny_model, kernels="torch"), []
    trainer.model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    expected = stock_gradients(stock_model(tiny_model), random_batch())
    torch.testing.assert_close(gradients(trainer, random_batch()), expected, atol=1e-5, rtol=0)
    assert len(widths) > 2 and max(widths) <= 128 and widths[::2] == widths[1::2]


def test_a_pass_ends_between_groups_unless_a_group_is_larger_than_it():
    def groups(prompt, response):
        return [np.array([g] * prompt + [s] * response) for g in range(10, 14) for s in range(8)]

    assert list(map(len, split(groups(4096, 128), 12_288))) == [8] * 4
    assert list(map(len, split(groups(4096, 128), 16_384))) == [16] * 2
    assert list(map(len, split(groups(16, 1024), 6200))) == [6] * 5 + [2]


@pytest.mark.parametrize(
    ("options", "ranks", "stays"),
    [
        ({}, 1, True),
        ({"max_staleness": 1}, 1, True),
        ({"lora_rank": 8}, 1, True),
        ({}, 8, True),
        ({}, 2, False),
        ({"weight_sync": "disk"}, 1, False),
        ({"rollout_backend": "sglang"}, 8, False),
    ],
    ids=str,
)
def test_a_4b_trainer_leaves_an_h100_to_its_engine_only_if_it_must(monkeypatch, options, ranks, stays):
    moves = []
    trainer = SimpleNamespace(offload=lambda: moves.append("host"), onload=lambda: moves.append("GPU"))
    monkeypatch.setattr(learner, "make_trainer", lambda *_: trainer)
    monkeypatch.setattr(learner, "load_config", lambda *_: QWEN3_4B)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=H100))
    rank = learner.Learner(Settings(**options), Rank(world_size=ranks, device="cuda:0"))
    assert rank.offload() == stays
    rank.onload()
    assert moves == ([] if stays else ["host", "GPU"])


def test_weights_are_not_shared_across_processes_that_cannot_map_them(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert not can_share(Settings(), "cuda:0") and can_share(Settings(in_process=True), "cuda:0")


def test_an_engine_computes_on_the_trainers_bf16_weights_in_shared_memory(tmp_path, monkeypatch):
    """In one process. `python -m benchmarks.gpu` tries it across two, by CUDA IPC."""
    monkeypatch.setattr("relax.backends.torch.triton.trial.find_fault", lambda *_: None)
    folder = save_tiny_model(tmp_path, "qwen2", num_hidden_layers=1)
    trainer, engine = triton_trainer(folder, dtype="bfloat16"), triton_engine(folder, dtype="bfloat16")
    if DEVICE.type == "cpu":
        sender = ZeroCopySender(describe_receiver(Settings(), 0), "cpu")
        sender.send(trainer.named_weights(), lambda buckets: lambda: asyncio.run(engine.load_weights(buckets[0])))
    else:
        asyncio.run(engine.load_tensors(trainer.named_weights(), share=True))
    attention = engine.model.model.layers[0].self_attn
    weights = [layer.weight for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    assert stacked(weights).data_ptr() == weights[0].data_ptr()

    asked, before = [Request([1, 2, 3], [0, 1], Sampling(1))], weights[0].clone()
    update(trainer, random_batch()[:1], 1e-2)
    batch = trajectories(asked, asyncio.run(engine.generate(asked)))
    assert not torch.equal(weights[0], before) and gap(batch, trainer.log_probs(batch)) == 0
