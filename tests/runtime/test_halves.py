"""--debug-rollout-only and --debug-train-only."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoTokenizer

import relax
from relax.checkpoint.batches import read_batch, write_batch
from relax.errors import UsageError
from relax.record import Run
from tests.runs import write_rows
from tests.runtime.jobs import Job

STEPS = 3


def vowels(response, **_):
    return sum(map(response.count, "aeiou")) + len(set(response)) / 10


def weights(run_dir):
    return load_file(run_dir / "checkpoints" / f"step-{STEPS:06d}" / "model" / "model.safetensors")


def kinds(run):
    return {event["kind"] for event in run.events()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("halves")


@pytest.fixture(scope="module")
def train(tiny_model, folder):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"Say {'a' * n}:", "label": "a"} for n in range(8)])
    job = {"hf_checkpoint": tiny_model, "prompt_data": rows, "eval_prompt_data": {"own": rows}, "num_rollout": STEPS}
    job |= {"rollout_batch_size": 2, "n_samples_per_prompt": 4, "rollout_max_response_len": 6, "lr": 3e-3}
    return lambda name, **more: relax.train(reward=vowels, **job | {"run_dir": str(folder / name)} | more)


@pytest.fixture(scope="module")
def whole(train, folder):
    return train("whole", save_debug_rollout_data=str(folder / "saved" / "{rollout_id}.pt"), save_interval=1)


@pytest.fixture(scope="module")
def rollouts(train, folder):
    return train("rollouts", debug_rollout_only=True, save_hf=str(folder / "exported"), save_interval=1)


def test_the_trainer_alone_repeats_a_whole_run_to_the_bit(train, whole, folder):
    alone = train("alone", load_debug_rollout_data=str(folder / "saved" / "{rollout_id}.pt"))
    assert "engine_started" not in kinds(alone) and "engine_started" in kinds(whole)
    for name in ("loss", "grad_norm", "logprob_gap_max"):
        assert [row[name] for row in alone.steps()] == [row[name] for row in whole.steps() if row["step"]]
    assert min(row["grad_norm"] for row in alone.steps()) > 0
    np.testing.assert_equal(weights(folder / "alone"), weights(folder / "whole"))
    with pytest.raises(UsageError, match="was trained on saved batches, so it has no position in the data"):
        train("onward", load=str(folder / "alone"), num_rollout=STEPS + 1)


def test_the_trainer_alone_takes_up_a_whole_run_at_its_checkpoint(train, whole, folder):
    options = {"load_debug_rollout_data": str(folder / "saved" / "{rollout_id}.pt")}
    train("taken-up", load=str(folder / "whole" / "checkpoints" / "step-000002"), **options)
    np.testing.assert_equal(weights(folder / "taken-up"), weights(folder / "whole"))


def test_rollouts_alone_are_scored_and_saved_and_train_nothing(rollouts, whole, folder, tiny_model):
    assert "trainer_started" not in kinds(rollouts) and "checkpoint" not in kinds(rollouts)
    assert not (folder / "exported").exists()
    rows = [row for row in rollouts.steps() if row["step"]]
    assert [row["staleness_max"] for row in rows] == [0] * STEPS and not any("loss" in row for row in rows)
    first, expected = read_batch(folder / "rollouts/batches/step-000001.npz"), read_batch(folder / "saved/1.pt")
    assert [t.tokens.tolist() for t in first] == [t.tokens.tolist() for t in expected]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    last = read_batch(folder / "rollouts/batches/step-000003.npz")
    responses = [tokenizer.decode(t.tokens[t.targets], skip_special_tokens=True) for t in last]
    assert [t.reward for t in last] == pytest.approx(list(map(vowels, responses)))


@pytest.mark.parametrize("name", ["rollouts", "rollouts/batches", "rollouts/batches/step-000001.npz"])
def test_a_gap_is_measured_only_while_the_weights_are_those_that_sampled(train, rollouts, folder, name):
    rows = train(name.replace("/", "-") + "-trained", load_debug_rollout_data=str(folder / name)).steps()
    assert rows[0]["logprob_gap_max"] < 1e-4
    assert ["logprob_gap_max" in row for row in rows] == [True, False, False]


def test_a_secret_is_not_saved(train, folder, tiny_model, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", secret := "sk-0123456789abcdef")
    rows = write_rows(folder / "secret.jsonl", [{"prompt": f"{n}: {secret} is", "label": "a"} for n in range(4)])
    train("secret", debug_rollout_only=True, prompt_data=rows, num_rollout=1)
    tokenizer, batch = AutoTokenizer.from_pretrained(tiny_model), read_batch(folder / "secret/batches/step-000001.npz")
    assert all(" is" in (text := tokenizer.decode(t.tokens)) and secret not in text for t in batch)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("whole", {"debug_rollout_only": True}, "holds a whole run, and this is a run of --debug-rollout-only"),
        ("rollouts", {}, "holds a run of --debug-rollout-only, and this is a whole run"),
        ("rollouts", {"load_debug_rollout_data": "rollouts"}, "Give it a --run-dir of its own"),
        ("new", {"debug_rollout_only": True, "load": "whole"}, "has no trainer to load"),
        ("new", {"debug_rollout_only": True, "sft_warmup_steps": 1, "sft_data": "rows.jsonl"}, "no trainer for the"),
        ("new", {"debug_train_only": True}, "needs the batches to train on"),
        ("new", {"load_debug_rollout_data": "rollouts", "num_rollout": 9}, "for step 4.*pass --num-rollout 3"),
        ("new", {"load_debug_rollout_data": "absent"}, "no batch for step 1"),
        ("new", {"load_debug_rollout_data": "rows.jsonl"}, "another kind of file"),
        ("new", {"load_debug_rollout_data": "foreign.npz"}, "so it is from another model"),
        ("new", {"save_debug_rollout_data": "rows.jsonl/{rollout_id}"}, "is not a folder that you can write to"),
    ],
)
def test_a_half_that_cannot_run_is_refused(train, whole, rollouts, folder, monkeypatch, name, options, message):
    monkeypatch.chdir(folder)
    batch = read_batch(folder / "saved" / "1.pt")
    batch[0].tokens[0] = 1 << 20
    write_batch(folder / "foreign.npz", batch)
    before = whole.steps(), rollouts.steps()
    with pytest.raises(UsageError, match=message):
        train(name, **options)
    assert (whole.steps(), rollouts.steps()) == before and not (folder / "new").exists()


@pytest.mark.cluster
def test_each_half_runs_on_ray(tiny_model, tmp_path):
    flags = "--num-rollout 2 --debug-rollout-only"
    with Job(tiny_model, tmp_path, flags, reward="letters").start() as job:
        job.finish()
    assert job.events("engine_started") and not job.events("trainer_started")
    shutil.move(job.run_dir, tmp_path / "sampled")
    flags = f"""--num-rollout 2 --load-debug-rollout-data {tmp_path / "sampled"} --resource {{"actor":[2,0]}}"""
    with Job(tiny_model, tmp_path, flags, reward="absent").start() as job:
        job.finish()
    assert len(job.events("trainer_started")[0]["pids"]) == 2 and not job.events("engine_started")
    assert Run.open(job.run_dir).steps()[0]["logprob_gap_max"] < 1e-4 and job.events("checkpoint")
