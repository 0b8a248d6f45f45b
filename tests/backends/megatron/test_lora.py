"""LoRA on Megatron, against peft with AdamW."""

import numpy as np
import peft
import pytest
import torch

from relax.algorithms.interface import LossInputs
from tests.backends.megatron.expected import LOSS, LR, distance, run, updates, with_stacked_experts
from tests.backends.megatron.ranks import layout, weights, weights_while_offloaded
from tests.backends.torch.helpers import padded_scores, random_batch, stock_model
from tests.families import stored

pytestmark = pytest.mark.usefixtures("models")

LORA = {"lora_rank": 4, "lora_alpha": 12, "use_kl_loss": True}
FULL = {"recompute_granularity": "full"}


def with_adapter(folder, checkpoint):
    return peft.PeftModel.from_pretrained(stock_model(folder), checkpoint / "model", is_trainable=True).eval()


def scores(model, batch):
    return map(torch.cat, padded_scores(model, batch, 0.7))


def train_with_peft(model, batch):
    trained, results = [parameter for parameter in model.parameters() if parameter.requires_grad], []
    adam = torch.optim.AdamW(trained, lr=LR, betas=(0.9, 0.98), eps=1e-5, weight_decay=0.1)
    for _ in range(3):
        log_probs, entropy = scores(model, batch)
        LOSS(LossInputs.of(batch, log_probs, entropy)).backward()
        results.append((log_probs.detach(), torch.nn.utils.clip_grad_norm_(trained, 0.5)))
        adam.step()
        adam.zero_grad()
    return results


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", layout(tp=2, pp=2, **FULL)),
        ("qwen3_5_moe", layout(tp=2, ep=2, etp=1)),
        ("qwen3_next", layout(pp=2, ranks=4, lora_target_modules=["q_proj"])),  # The first stage has no adapter.
        ("deepseek_v3", layout(tp=2, cp=2, ep=2, **FULL)),
        ("gpt_oss", layout(tp=2)),
        ("qwen3_5_text", layout(tp=4)),  # Two ranks share each key-value head.
    ],
)
def test_three_updates_agree_with_peft_and_the_base_is_the_reference(families, tmp_path, family, options):
    folder, batch = families(family), random_batch()
    steps = [("save", tmp_path / "0"), *updates(batch), ("log_probs", batch, {"reference": True})]
    steps += [("save", tmp_path / "3"), weights]
    _, *results, reference, _, sent = run(folder, steps, rollout_backend="sglang", **LORA, **options)[-1]
    model = with_adapter(folder, tmp_path / "0")
    for update, (log_probs, norm) in zip(results, train_with_peft(model, batch), strict=True):
        np.testing.assert_allclose(np.concatenate(update.log_probs), log_probs, rtol=0, atol=2e-5)
        np.testing.assert_allclose(update.grad_norm, norm, rtol=1e-4)
    np.testing.assert_allclose(np.concatenate(reference), next(scores(stock_model(folder), batch)).detach(), atol=1e-5)
    saved = with_adapter(folder, tmp_path / "3").state_dict()
    torch.testing.assert_close(saved, model.state_dict(), atol=1e-5, rtol=0)
    torch.testing.assert_close(with_stacked_experts(sent), model.merge_and_unload().state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_resumes_exactly_after_an_offload_and_at_another_layout(models, tmp_path, dtype):
    folder, options = models("llama"), LORA | {"dtype": dtype}
    first, rest = [*updates(random_batch(), 1), ("save", tmp_path), weights], [*updates(random_batch(), 2), weights]
    steps = [*first, weights_while_offloaded, *rest, ("load", tmp_path), *rest]
    results = run(folder, steps, **options, **layout(pp=2))[0]
    saved, (held, meanwhile), unbroken, resumed = results[2], results[3], results[6], results[-1]
    assert (held, distance(meanwhile, saved), distance(resumed, unbroken)) == (0, 0, 0)
    assert set(saved) == {name.removeprefix("base_model.model.")[:-7] for name in stored(tmp_path / "model")}
    moved = run(folder, [("load", tmp_path), *rest], **options, **layout(tp=2))[0][-1]
    assert distance(moved, unbroken) < (1e-5 if dtype == "float32" else 5e-3)


def test_a_score_head_is_trained_whole_beside_the_adapter(models, tmp_path):
    from transformers import AutoModelForSequenceClassification

    batch = random_batch()
    steps = [("log_probs", batch), *updates(batch, 2), ("log_probs", batch), ("save", tmp_path)]
    before, _, _, after, _ = run(models("llama"), steps, algorithm="reward", lora_rank=4, **layout(tp=2))[0]
    base = AutoModelForSequenceClassification.from_pretrained(models("llama"), num_labels=1)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "model").merge_and_unload()
    expected = model.score(model.model(torch.tensor(batch[0].tokens[None])).last_hidden_state)[
        0, batch[0].targets - 1, 0
    ]
    np.testing.assert_allclose(after[0], expected.detach(), atol=1e-5)
    assert np.abs(after[0] - before[0]).max() > 1e-2
