import logging

import numpy as np
import pytest
import torch

from relax.backends.protocols import Rank
from relax.backends.torch import kernels
from relax.backends.torch.trainer import TorchTrainer
from relax.config.settings import Settings
from tests.backends.torch.helpers import make_trainer, padded_scores, random_batch, stock_model, update
from tests.tiny import save_tiny_model


def stock_gradients(model, batch, temperature=1.0, entropy_coef=0.0):
    model.zero_grad()
    log_probs, entropy = padded_scores(model, batch, temperature)
    gain = sum(
        (t.fields["advantages"][0] * lp + entropy_coef * h).sum()
        for t, lp, h in zip(batch, log_probs, entropy, strict=True)
    )
    (-gain / sum(len(t.targets) for t in batch)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def gradients(trainer, batch, **settings):
    found = {}

    def keep(before_step):
        masters = trainer.optimizer.masters.items()
        found.update({name: master.grad.cpu() for name, master in masters if master.grad is not None})
        return 0.0, 0.0

    trainer.optimizer.step = keep
    update(trainer, batch, 0.0, **settings)
    return found


@pytest.mark.parametrize(
    "split", [{}, {"max_tokens_per_gpu": 1}, {"max_tokens_per_gpu": 90}, {"micro_batch_size": 3}], ids=str
)
@pytest.mark.parametrize("seed", [0, 1])
def test_gradient_equals_a_padded_forward_for_any_split(tiny_model, split, seed):
    batch = random_batch(seed)
    expected = stock_gradients(stock_model(tiny_model), batch)
    torch.testing.assert_close(gradients(make_trainer(tiny_model, **split), batch), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("entropy_coef", [0, 0.3])
def test_gradient_with_temperature_entropy_and_a_chunked_vocabulary(tiny_model, monkeypatch, entropy_coef):
    monkeypatch.setattr(kernels, "CHUNK_LOGITS", 258 * 17)
    batch = random_batch()
    expected = stock_gradients(stock_model(tiny_model), batch, 0.7, entropy_coef)
    found = gradients(make_trainer(tiny_model, rollout_temperature=0.7), batch, entropy_coef=entropy_coef)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_an_update_reports_the_log_probs_and_entropy_of_a_padded_forward(tiny_model):
    result = update(make_trainer(tiny_model, rollout_temperature=0.7), random_batch(), 0.0)
    with torch.no_grad():
        expected = padded_scores(stock_model(tiny_model), random_batch(), 0.7)
    for found, values in zip((result.log_probs, result.entropy), expected, strict=True):
        np.testing.assert_allclose(np.concatenate(found), torch.cat(values), atol=1e-5)


ARCHITECTURES = [
    ("llama", {"attention_bias": True, "pad_token_id": 5}, True),
    ("llama", {"mlp_bias": True, "hidden_act": "gelu"}, True),
    ("mistral", {"sliding_window": None}, True),
    ("qwen2", {}, True),
    ("qwen3", {"tie_word_embeddings": False}, True),
    ("qwen3_moe", {}, True),
    ("gpt2", {}, True),
    ("mistral", {"sliding_window": 8}, True),
    ("gemma3_text", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}, True),
    ("gemma2", {}, False),
    ("granite", {"logits_scaling": 4.0}, False),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
]


@pytest.mark.parametrize(("model_type", "shape", "fast"), ARCHITECTURES, ids=[a[0] for a in ARCHITECTURES])
def test_every_architecture_is_correct_and_a_slow_one_says_so(tmp_path, caplog, model_type, shape, fast):
    folder, batch = save_tiny_model(tmp_path, model_type, **shape), random_batch()
    with caplog.at_level(logging.WARNING):
        trainer = make_trainer(folder)
    assert ("plain path" not in caplog.text) == fast
    torch.testing.assert_close(
        gradients(trainer, batch), stock_gradients(stock_model(folder), batch), atol=1e-5, rtol=0
    )


def test_shared_prefixes_are_computed_once_and_only_targets_are_projected(tiny_model):
    """In bf16, where the head is called as a module."""
    trainer, batch, rows = make_trainer(tiny_model, dtype="bfloat16"), random_batch(), {}
    for name in ("model.norm", "lm_head"):
        hook = lambda module, inputs, output, name=name: rows.update({name: output.shape[-2]})  # noqa: E731
        trainer.model.get_submodule(name).register_forward_hook(hook)
    trainer.log_probs(batch)
    assert rows["model.norm"] == len({tuple(t.tokens[:end]) for t in batch for end in range(1, len(t.tokens))})
    assert rows["lm_head"] == len({tuple(t.tokens[:end]) for t in batch for end in t.targets})


def test_three_updates_match_stock_adamw_with_clipping_and_decay(tiny_model):
    trainer, model = make_trainer(tiny_model, clip_grad=0.5, weight_decay=0.1, adam_eps=1e-4), stock_model(tiny_model)
    groups = [{"params": [p], "weight_decay": 0.1 if p.dim() > 1 else 0} for p in model.parameters()]
    adam = torch.optim.AdamW(groups, lr=1e-3, eps=1e-4)
    for seed in range(3):
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        stock_gradients(model, random_batch(seed))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adam.step()
        result = update(trainer, random_batch(seed), 1e-3)
        change = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before
        assert result.grad_norm == pytest.approx(norm.item(), rel=1e-4)
        assert result.weight_update_ratio == pytest.approx((change.norm() / before.norm()).item(), rel=0.1)
    torch.testing.assert_close(dict(trainer.named_weights()), dict(model.named_parameters()), atol=1e-5, rtol=0)


def test_bf16_does_not_round_small_updates_away(tiny_model):
    trainer, batch = make_trainer(tiny_model, dtype="bfloat16"), random_batch()[:2]
    name = "model.layers.0.mlp.down_proj.weight"
    start = trainer.optimizer.masters[name].clone()
    for _ in range(20):
        result = update(trainer, batch, 1e-6)
    weights = dict(trainer.named_weights())[name]
    large = start.abs() > 0.01  # One step is under a thirtieth of the spacing of bf16 here.
    assert (trainer.optimizer.masters[name] - start).abs().median() == pytest.approx(20e-6, rel=0.05)
    assert weights.dtype == torch.bfloat16
    assert (weights != start.bfloat16())[large].any()
    assert result.log_probs[0].dtype == np.float32
    assert not np.array_equal(result.log_probs[0], torch.tensor(result.log_probs[0]).bfloat16().float())


def test_a_non_finite_gradient_changes_nothing(tiny_model):
    trainer, untouched, bad = make_trainer(tiny_model), make_trainer(tiny_model), random_batch()
    bad[0].fields["advantages"][0] = np.nan
    assert np.isnan(update(trainer, bad, 1e-2).grad_norm)
    for each in (trainer, untouched):
        update(each, random_batch(), 1e-2)
    torch.testing.assert_close(dict(trainer.named_weights()), dict(untouched.named_weights()), atol=0, rtol=0)


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", "float32"), ("llama", "bfloat16"), ("qwen3_moe", "auto")])
def test_resume_continues_exactly_and_keeps_the_original_reference(tmp_path, model_type, dtype):
    folder = save_tiny_model(tmp_path / "base", model_type)
    unbroken, resumed = (make_trainer(folder, dtype=dtype, use_kl_loss=True) for _ in range(2))
    original = unbroken.log_probs(random_batch())
    update(unbroken, random_batch(0), 1e-2)
    unbroken.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    for trainer in (unbroken, resumed):
        update(trainer, random_batch(1), 1e-2)
    torch.testing.assert_close(resumed.optimizer.masters, unbroken.optimizer.masters, atol=0, rtol=0)
    torch.testing.assert_close(resumed.log_probs(random_batch(), reference=True), original)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_gradient_on_a_gpu_after_an_offload(tiny_model, dtype, tolerance):
    trainer, batch = TorchTrainer(Settings(hf_checkpoint=tiny_model, dtype=dtype), Rank(device="cuda")), random_batch()
    trainer.offload()
    trainer.onload()
    found = gradients(trainer, batch)
    for name, expected in stock_gradients(stock_model(tiny_model), batch).items():
        assert (found[name] - expected).norm() < tolerance * expected.norm()
