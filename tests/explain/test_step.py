"""Each fault is provoked in a real run, which keeps the step. The explanation must find what was put there."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from relax.backends.torch.scoring import LogProbModel
from relax.checkpoint.bad_steps import BATCH, BadStepStore
from relax.checkpoint.batches import read_batch
from relax.explain.step import explain_step
from relax.record import Run
from tests.backends.torch.helpers import padded_scores, stock_model
from tests.explain.step_runs import HERE, POISONED, SAMPLES, train, train_on
from tests.runs import write_rows
from tests.tiny import picture, save_tiny_model, save_tiny_vision_model, tiny_tokenizer

FEW = {"rollout_batch_size": 2, "n_samples_per_prompt": 4}


def samples_in(found):
    return [culprit["samples"] for culprit in found.facts["culprits"]]


def with_embedding(folder, character, value):
    """A model in which one token's embedding has this value throughout."""
    model = save_tiny_model(folder, tie_word_embeddings=False, rms_norm_eps=1e-8)
    weights = load_file(file := Path(model, "model.safetensors"))
    weights["model.embed_tokens.weight"][tiny_tokenizer().encode(character)] = value
    save_file(weights, file, {"format": "pt"})
    return model


def demonstrations(count, odd):
    return [{"prompt": f"Say {n}:", "completion": "ab#cd" if n == odd else "abcd"} for n in range(count)]


def test_a_poisoned_sample_among_64_is_found_in_at_most_10_passes(tiny_model, tmp_path, monkeypatch):
    run, scored, score = train(tmp_path, tiny_model, advantage_fn=f"{HERE}.one_nan"), [], LogProbModel.__call__
    monkeypatch.setattr(LogProbModel, "__call__", lambda self, part, *a: scored.extend(part) or score(self, part, *a))
    found = explain_step(run, 1)
    assert (found.cause, found.facts["samples"], samples_in(found)) == ("bad_samples", SAMPLES, [[POISONED]])
    assert found.facts["passes"] <= 10
    assert len(scored) <= 3 * SAMPLES
    [culprit], poisoned = found.facts["culprits"], read_batch(run / "bad_steps/step-000001" / BATCH)[POISONED]
    assert (culprit["origin"], culprit["term"], culprit["row"]) == ("loss", "policy_loss", POISONED // 16)
    assert [token["position"] for token in culprit["tokens"]] == [poisoned.targets[1]]
    assert found.facts["inputs_not_finite"] == {"advantages": {"samples": [POISONED]}}
    assert found.advice.endswith("Mend the advantage function.")


def test_each_of_several_is_found(tiny_model, tmp_path):
    found = explain_step(train(tmp_path, tiny_model, advantage_fn=f"{HERE}.nan_at_the_ends_and_between"), None)
    assert (found.cause, samples_in(found)) == ("bad_samples", [[0], [POISONED], [SAMPLES - 1]])


def test_a_loss_with_a_finite_value_is_blamed_and_the_mended_one_is_tried(tiny_model, tmp_path):
    run = train(tmp_path, tiny_model, advantage_fn=f"{HERE}.one_marked", policy_loss=f"{HERE}.root_at_zero")
    assert math.isfinite(Run.open(run).steps()[-1]["loss"])
    found = explain_step(run, 1)
    assert (samples_in(found), found.facts["inputs_not_finite"]) == ([[POISONED]], {})
    assert "root_at_zero" in found.summary
    mended = explain_step(run, 1, {"policy_loss": f"{HERE}.mended"})
    assert (mended.cause, math.isfinite(mended.facts["replayed_norm"])) == ("not_reproduced", True)
    assert "--policy-loss" in mended.facts["differences"][0]


def test_a_term_that_fails_on_every_sample_blames_none_of_them(tiny_model, tmp_path):
    kl = {"use_kl_loss": True, "kl_loss_coef": 0.1, "kl_loss_type": f"{HERE}.root_of_a_negative"}
    found = explain_step(train(tmp_path, tiny_model, **FEW | kl), 1)
    assert (found.cause, {culprit["term"] for culprit in found.facts["culprits"]}) == ("many_samples", {"kl_loss"})


def test_a_spike_is_run_again_with_the_gradient_that_transformers_gives(tiny_model, tmp_path):
    run = train(tmp_path, tiny_model, 6, advantage_fn=f"{HERE}.huge_from_step_5", save_interval=5, **FEW)
    found = explain_step(run, None)
    assert (found.step, found.facts["fault"], samples_in(found)) == (6, "spike", [[47]])
    assert [token["values"]["advantages"] for token in found.facts["culprits"][0]["tokens"]] == [1e6]

    model, batch = stock_model(run / "checkpoints/step-000005/model"), read_batch(run / "bad_steps/step-000006" / BATCH)
    pulls = [torch.from_numpy(t.fields["advantages"] * t.fields["weights"]) for t in batch]
    (torch.cat(pulls) @ torch.cat(padded_scores(model, batch)[0])).backward()
    expected = float(torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]))
    assert [found.facts["replayed_norm"], found.facts["grad_norm"]] == pytest.approx([expected] * 2, rel=1e-3)


def test_a_token_whose_embedding_is_zero_spikes_in_the_backward_pass(tmp_path):
    """The first norm divides its gradient by nearly nothing, as it does for a real model's untrained tokens."""
    model = with_embedding(tmp_path / "model", "#", 0.0)
    found = explain_step(train_on(tmp_path, model, demonstrations(10, odd=9), 5, algorithm="sft"), 5)
    [culprit] = found.facts["culprits"]
    assert (culprit["origin"], culprit["layer"]) == ("backward", "model.embed_tokens.weight")
    assert ([token["text"] for token in culprit["tokens"]], "Say 9:" in culprit["prompt"]) == (["#"], True)


def test_the_first_layer_that_is_not_finite_is_named_with_its_token(tmp_path):
    model = with_embedding(tmp_path / "model", "#", math.nan)
    found = explain_step(train_on(tmp_path, model, demonstrations(8, odd=5), algorithm="sft"), 1)
    [culprit] = found.facts["culprits"]
    assert (found.cause, found.facts["weights"]["not_finite"]) == ("bad_weights", ["model.embed_tokens.weight"])
    assert (culprit["origin"], culprit["layer"], culprit["examples"]) == ("forward", "model.embed_tokens", [5])
    assert [token["text"] for token in culprit["tokens"]] == ["#"]


def test_a_pair_stays_together(tiny_model, tmp_path):
    rows = [{"prompt": f"Say {n}:", "chosen": "yes", "rejected": "no" * (20 if n == 2 else 1)} for n in range(4)]
    run = train_on(tmp_path, tiny_model, rows, algorithm="dpo", policy_loss=f"{HERE}.nan_on_a_long_answer")
    [culprit] = explain_step(run, 1).facts["culprits"]
    assert (culprit["examples"], culprit["token_count"]) == ([2], len("no" * 20) + 1)


def test_an_update_that_wrecks_the_weights_is_blamed_and_not_the_steps_after_it(tiny_model, tmp_path):
    run = train(tmp_path, tiny_model, 2, lr=1e30, **FEW)
    assert list(BadStepStore(run).folders()) == [2, 1]
    found = explain_step(run, None)
    assert (found.step, found.cause, "--lr" in found.advice) == (1, "update_too_large", True)


def test_a_fault_that_does_not_come_again_is_said_not_to(tiny_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FACTOR", "nan")
        run = train(tmp_path, tiny_model, policy_loss=f"{HERE}.nan_while_asked", **FEW)
    found = explain_step(run, 1)
    assert (found.cause, found.is_fault, found.facts["passes"]) == ("not_reproduced", True, 1)
    assert "The weights and the batch are the same" in found.advice


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"lora_rank": 4, "lr": 1e-2},
        {"global_batch_size": 4, "ppo_epochs": 2},
        {"algorithm": "ppo"},
        {"max_staleness": 1},
        {"use_rollout_routing_replay": True},
        {"multimodal_keys": {"image": "images"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_kinds_of_run_are_explained(tiny_model, tmp_path, options):
    if "use_rollout_routing_replay" in options:
        tiny_model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    if "multimodal_keys" in options:
        tiny_model = save_tiny_vision_model(tmp_path / "model", "qwen3_vl")
        (tmp_path / "red.png").write_bytes(picture("red"))
        rows = [{"prompt": f"<image>{n}?", "images": "red.png"} for n in range(2)]
        options = options | {"prompt_data": write_rows(tmp_path / "pictures.jsonl", rows)}
    run = train(tmp_path, tiny_model, advantage_fn=f"{HERE}.nan_in_the_last_sample", **FEW | options)
    found = explain_step(run, 1)
    assert (found.cause, samples_in(found), found.facts["weights"]["exact"]) == ("bad_samples", [[7]], True)
    assert found.facts["update"] == (2 if "ppo_epochs" in options else 1)


def test_a_critics_bad_update_is_explained(tiny_model, tmp_path):
    path = f"{HERE}.with_a_huge_log_prob"
    run = train(tmp_path, tiny_model, algorithm="ppo", kl_coef=0.1, custom_generate_function_path=path, **FEW)
    found = explain_step(run, 1)
    assert (found.facts["role"], samples_in(found)) == ("critic", [[3]])


def test_without_its_own_weights_the_nearest_are_used_and_named(tiny_model, tmp_path):
    run = train(tmp_path, tiny_model, 2, advantage_fn=f"{HERE}.nan_in_step_2", bad_steps_max_gb=1e-4)
    assert BadStepStore(run).read(2).kept == "batch"
    found = explain_step(run, 2)  # The update was skipped, so the checkpoint after it has its weights.
    assert found.facts["weights"] == {"source": "the checkpoint of step 2", "exact": True, "not_finite": []}
    shutil.rmtree(run / "checkpoints")
    found = explain_step(run, 2)
    assert (samples_in(found), found.facts["weights"]["exact"]) == ([[SAMPLES + POISONED]], False)
    assert "the initial model: 1 step earlier" in found.as_text()
