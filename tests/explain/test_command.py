"""`relax explain` as a user meets it: its output, its exit status, and its answers to bad input."""

import json
import shutil
from pathlib import Path

import pytest

import relax
from relax.cli.main import main
from relax.explain import subject
from tests.explain import gap_runs
from tests.explain.gap_runs import contents
from tests.explain.step_runs import HERE, POISONED, SAMPLES, train, train_on

BOTH = [["--step", "2"], ["--gap"]]
KEPT = "bad_steps/step-000002"


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    """Its second step has a poisoned sample, and its loss is the user's own."""
    options = {"advantage_fn": f"{HERE}.nan_in_step_2", "policy_loss": f"{HERE}.mended"}
    return train(tmp_path_factory.mktemp("original"), tiny_model, 3, **options)


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def explain(capsys):
    def explain(*words):
        capsys.readouterr()
        status = main(["explain", *map(str, words)])
        return status, *capsys.readouterr()

    return explain


@pytest.fixture
def refusal(explain):
    def refusal(*words):
        status, out, err = explain(*words)
        assert (status, out) == (2, "")
        return err

    return refusal


def test_both_answer_in_words_and_in_json_and_leave_the_run_as_it_was(original, explain):
    before = contents(original)
    status, out, _ = explain(original)
    assert status == 1 and f"The cause is sample {SAMPLES + POISONED}" in out.splitlines()[0]
    status, out, _ = explain(original, "--step", 2, "--json")
    found = json.loads(out, parse_constant=pytest.fail)
    assert (status, found["cause"], found["facts"]["culprits"][0]["samples"]) == (1, "bad_samples", [101])
    status, out, _ = explain(original, "--gap")
    assert status == 0 and out.startswith("The gap is rounding.")
    status, out, _ = explain(original, "--gap", "--step", 1, "--json")
    assert (status, json.loads(out)["cause"], json.loads(out)["step"]) == (0, "rounding", 1)
    assert contents(original) == before


def test_a_step_with_nothing_to_explain_says_so(original, explain, refusal):
    status, out, _ = explain(original, "--step", 1)
    assert status == 0 and out.startswith("Nothing to explain") and "It kept these steps: 2." in out
    assert "has no step 9. It has steps 1 to 3." in refusal(original, "--step", 9)
    assert "has not kept the tokens of step 9" in refusal(original, "--gap", "--step", 9)


def test_a_run_without_an_engine_has_nothing_to_explain(tiny_model, tmp_path, explain, refusal):
    run = train_on(tmp_path, tiny_model, [{"prompt": "Hi", "completion": "Hello"}], algorithm="sft")
    assert explain(run)[0] == 0
    assert "sft samples nothing" in refusal(run, "--gap")


def test_a_run_of_an_earlier_release_is_told_what_is_needed(explain, refusal):
    run = Path(__file__).parents[1] / "releases/0.1.0/grpo"
    assert explain(run)[0] == 0
    assert "Train one more step with this version of Relax" in refusal(run, "--gap")


@pytest.mark.parametrize("words", BOTH)
def test_a_folder_that_is_no_run_is_refused(tmp_path, refusal, words):
    assert str(tmp_path) in refusal(tmp_path, *words)


def test_a_copys_code_runs_only_if_it_is_trusted(copy, explain, refusal):
    assert f"--policy-loss {HERE}.mended. If you trust the run, pass --trust-code" in refusal(copy)
    assert explain(copy, "--trust-code")[0] == explain(copy, "--set", "policy-loss=clipped")[0] == 1
    assert explain(copy, "--gap")[0] == 0
    manifest = json.loads((copy / "run.json").read_text())
    manifest["settings"]["sglang_python"] = str(copy / "python")
    (copy / "run.json").write_text(json.dumps(manifest))
    assert "--sglang-python" in refusal(copy, "--gap")


@pytest.mark.parametrize("words", BOTH)
def test_a_model_that_is_too_large_is_refused_with_its_need(original, refusal, monkeypatch, words):
    monkeypatch.setattr(subject, "free_bytes", lambda device: 100_000)
    assert "the model is too large for this machine" in refusal(original, *words)


@pytest.mark.parametrize("words", BOTH)
def test_a_model_that_has_moved_is_asked_for(tiny_model, tmp_path, explain, refusal, words):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    run = train(tmp_path, model, 2, advantage_fn=f"{HERE}.nan_in_step_2", bad_steps_max_gb=1e-4)
    shutil.rmtree(model)
    shutil.rmtree(run / "checkpoints")
    (tmp_path / "rows.jsonl").unlink()
    assert "--set hf_checkpoint=FOLDER" in refusal(run, *words)
    assert explain(run, *words, "--set", f"hf_checkpoint={tiny_model}")[0] < 2


def test_a_gap_whose_checkpoint_is_deleted_asks_for_it(tiny_model, tmp_path, refusal):
    path = "tests.explain.gap_runs.sends_a_secret_hint"
    run = gap_runs.train(tmp_path, tiny_model, 2, custom_generate_function_path=path, kernels="torch")
    shutil.rmtree(run / "checkpoints")
    assert "needs the checkpoint of step 1, which the run does not have" in refusal(run, "--gap", "--step", 2)


def test_a_step_that_was_deleted_says_how_to_get_it(copy, refusal):
    shutil.rmtree(copy / KEPT)
    assert "does not hold that step's batch" in refusal(copy, "--step", 2)


@pytest.mark.parametrize("file", ["bad_step.json", "batch.npz", "model/model.safetensors", "model/config.json"])
def test_a_file_that_is_cut_short_is_named(copy, refusal, file):
    path = copy / KEPT / file
    path.write_bytes(path.read_bytes()[:200])
    assert str(path.parent) in refusal(copy, "--step", 2, "--trust-code")


def test_tokens_that_are_cut_short_are_named(copy, refusal):
    for path in (copy / "gap").glob("*.npz"):
        path.write_bytes(path.read_bytes()[:200])
    assert "is damaged" in refusal(copy, "--gap", "--trust-code")


def test_a_bad_change_of_a_setting_is_refused(original, refusal):
    assert "is not NAME=VALUE with the name of a setting" in refusal(original, "--set", "los=x")
    assert "lr" in refusal(original, "--set", "lr=fast")
    assert "step_runs.py, line" in refusal(original, "--set", f"policy_loss={HERE}.raises")


def test_a_loss_that_was_a_python_object_is_asked_for_only_where_it_is_needed(tiny_model, tmp_path, explain, refusal):
    algorithm = relax.algorithms.Algorithm(policy_loss=lambda log_probs: log_probs.sqrt())
    run = gap_runs.train(tmp_path, tiny_model, 1, algorithm=algorithm)
    assert "--set algorithm=FILE.py:NAME" in refusal(run)
    assert explain(run, "--gap")[0] == 0
