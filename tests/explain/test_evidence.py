"""What a run keeps for `relax explain`: within its bounds, without secrets, and never at the cost of the run."""

import errno
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from relax.backends.torch.trainer import TorchTrainer
from relax.checkpoint import batches
from relax.checkpoint.bad_steps import BadStepStore
from relax.checkpoint.batches import read_batch
from relax.errors import Diverged
from relax.record import Run
from relax.training import gap_evidence
from tests.backends.megatron.ranks import layout, on_ranks, train_steps
from tests.backends.torch.helpers import random_batch, stock_model
from tests.explain.step_runs import HERE, train
from tests.runs import write_rows
from tests.tiny import tiny_tokenizer

SPIKY = {"advantage_fn": f"{HERE}.huge_from_step_5", "rollout_batch_size": 2, "n_samples_per_prompt": 4}
POISONED = SPIKY | {"advantage_fn": f"{HERE}.nan_in_the_last_sample"}


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_healthy_run_keeps_no_bad_step_and_few_tokens(tiny_model, tmp_path):
    run = train(tmp_path, tiny_model, 10, rollout_batch_size=2, n_samples_per_prompt=4)
    assert not (run / "bad_steps").exists()
    steps = {each.step for each in gap_evidence.kept_steps(run)}
    assert {1, 2, 9, 10} <= steps and len(steps) <= 6


def test_the_worst_steps_stay_within_both_bounds_and_a_resume_remembers_the_usual_norm(tiny_model, tmp_path):
    limits = {"keep_bad_steps": 2, "bad_steps_max_gb": 4e-4}  # The weights take 0.3 MB.
    train(tmp_path, tiny_model, 4, **SPIKY | limits)
    run = train(tmp_path, tiny_model, 8, **SPIKY | limits)
    store = BadStepStore(run)
    assert {step: (folder / "model").exists() for step, folder in store.folders().items()} == {6: True, 7: False}
    assert bytes_in(store.root) <= 4e5
    assert [event["step"] for event in Run.open(run).events() if event["kind"] == "bad_step"] == [5, 6, 7, 8]


def test_keeping_a_step_changes_nothing_in_the_training(tiny_model, tmp_path):
    runs = [train(tmp_path / str(count), tiny_model, 6, keep_bad_steps=count, **SPIKY) for count in (0, 3)]
    assert [list(BadStepStore(run).folders()) for run in runs] == [[], [6, 5]]
    weights = [load_file(run / "checkpoints/step-000006/model/model.safetensors") for run in runs]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("what", ["weights", "batch"])
def test_a_full_disk_does_not_end_the_run(tiny_model, tmp_path, monkeypatch, what):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*((TorchTrainer, "save_weights") if what == "weights" else (batches.np, "savez")), full)
    run = Run.open(train(tmp_path, tiny_model, **POISONED))
    [event] = (event for event in run.events() if event["kind"] == "bad_step")
    assert (run.steps()[-1]["step"], event["kept"]) == (1, "batch" if what == "weights" else "nothing")
    assert not BadStepStore(run.path).staged.exists()


def test_no_kept_tokens_spell_a_secret(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", secret := "sk-4f9a0c17d2e8")
    data = write_rows(tmp_path / "data.jsonl", [{"prompt": f"Use {secret} or {secret}."}, {"prompt": "Hello."}])
    run = train(tmp_path, tiny_model, prompt_data=data, **POISONED)
    texts = [tiny_tokenizer().decode(t.tokens) for file in run.rglob("*.npz") for t in read_batch(file)]
    assert len(texts) > 8 and not any(secret in text for text in texts)
    assert any(f"Use {'*' * len(secret)} or {'*' * len(secret)}." in text for text in texts)


def test_a_steps_tokens_are_cut_to_their_bound(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(gap_evidence, "STEP_BYTES", 10_000)
    [kept] = gap_evidence.kept_steps(train(tmp_path, tiny_model))
    assert 0 < kept.kept == len(read_batch(kept.path)) < kept.sampled == 64
    assert kept.path.stat().st_size < 11_000


def test_a_run_that_diverges_says_which_step_to_explain(tiny_model, tmp_path):
    with pytest.raises(Diverged, match=r"`relax explain .*run --step 1` examines"):
        train(tmp_path, tiny_model, 3, lr=3e38, rollout_batch_size=2, n_samples_per_prompt=4)


@pytest.mark.parametrize("options", [layout(tp=2), {"train_backend": "torch", "ranks": 2}], ids=["megatron", "fsdp"])
def test_ranks_keep_the_weights_that_gave_the_gradient(tiny_model, tmp_path, options):
    if "ranks" not in options:
        pytest.importorskip("megatron")
    batch = [
        replace(t, sample=number, fields={"rollout_log_probs": np.zeros(len(t.targets), np.float32)})
        for number, t in enumerate(random_batch())
    ]
    job = {"hf_checkpoint": tiny_model, "run_dir": str(tmp_path), "advantage_fn": POISONED["advantage_fn"]}
    [(metrics, _), _] = on_ranks(train_steps, batch, **job | options)
    assert metrics[0]["nan_count"] == 1
    kept = stock_model(BadStepStore(tmp_path).staged / "model")
    torch.testing.assert_close(kept.state_dict(), stock_model(tiny_model).state_dict(), atol=0, rtol=0)
