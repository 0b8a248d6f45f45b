import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from relax.preflight import environment
from tests.preflight.commands import relax, write_rows

__all__ = ["relax"]


@pytest.fixture
def job(relax, tiny_model):
    write_rows("data.jsonl")
    Path("job.yaml").write_text(
        f"hf_checkpoint: {tiny_model}\nprompt_data: data.jsonl\nrm_type: exact\nrollout_max_response_len: 8\n"
    )
    return "job.yaml"


def test_runs_of_the_same_second_get_directories_of_their_own(relax, job, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "runs/now-")
    assert relax.report("check", job)["Run"] != relax.report("check", job)["Run"]


def test_it_spells_out_the_data_the_batch_and_the_memory(relax, job, tiny_model):
    sizes = "--rollout-batch-size 5 --n-samples-per-prompt 6 --global-batch-size 10 --num-rollout 7"
    report = relax.report("check", job, *sizes.split(), "--eval-prompt-data", write_rows("held.jsonl", 3))
    assert report["Batch"] == (
        "5 prompts x 6 responses = 30 samples a step, in 3 updates of 10; 7 steps = 21 updates\n"
    )
    assert report["Data"].startswith("10 rows; prompts have 25 to 25 tokens") and "3.50 epochs" in report["Data"]
    assert report["Held out"].startswith("eval: 3 rows") and report["Reward"] == "exact\n"
    assert re.match(r"about [\d.]+ GiB a trainer rank; [\d.]+ GiB an engine", report["Memory"])
    assert not {"Stood in", "Not checked", "Warning"} & set(report)
    assert sorted(path.name for path in Path().iterdir()) == ["data.jsonl", "held.jsonl", "job.yaml"]


def test_it_does_not_so_much_as_import_ray(job):
    code = "import sys; from relax.cli.main import main; sys.exit(main(['check', 'job.yaml']) or 'ray' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "Batch" in done.stdout, done.stderr


def test_settings_that_learn_nothing_get_a_warning(relax, job):
    warnings = relax.report("check", job, "--lr", 0, "--rollout-top-k", 1)["Warning"]
    assert "--lr is 0" in warnings and "--rollout-top-k 1" in warnings


def test_alone_it_reports_on_this_machine_and_each_package(relax, monkeypatch):
    Path("crashes.py").write_text("raise OSError('libfoo.so is missing')")
    packages = {"psutil": ("psutil", None), "pytest": ("crashes", None), "absent-rl": ("absent", "extra")}
    monkeypatch.setattr(environment, "PACKAGES", packages)
    report = relax.report("check")
    assert platform.python_version() in report["Python"] and torch.__version__ in report["torch"]
    assert "float32" in report["dtypes"] and "cores" in report["CPU"]
    assert report["psutil"].endswith(", imports\n") and "broken: OSError: libfoo.so is missing" in report["pytest"]
    assert "pip install 'relax-rl[extra]'" in report["absent-rl"]


BAD_INPUT = {
    "unknown flag": ({}, "job.yaml --rollout-bach-size 4", "Did you mean --rollout-batch-size?"),
    "unknown key": ({"b.yaml": "lr: 1\nnum_rolout: 3"}, "b.yaml", "line 2: there is no setting num_rolout. Did you"),
    "no column of tools": ({}, "job.yaml --tool-key tools", "there is no column 'tools'"),
    "sizes": ({}, "job.yaml --global-batch-size 24", "24 does not divide the 64 samples of a step"),
    "a group of one": ({}, "job.yaml --n-samples-per-prompt 1", "must be at least 2"),
    "too long": ({}, "job.yaml --rollout-max-response-len 512", "longer than the model's context, 512 tokens"),
    "layout": ({}, "job.yaml --train-backend megatron --tensor-model-parallel-size 3", "These would work"),
    "no settings file": ({}, "absent.yaml", "cannot read the settings file absent.yaml"),
    "no model": ({}, "job.yaml --hf-checkpoint ./absent", "./absent does not exist"),
    "no reference": ({}, "job.yaml --use-kl-loss --ref-load ./absent", "--ref-load takes a Hugging Face model"),
    "no data": ({}, "job.yaml --prompt-data date.jsonl", "no such file or folder. Did you mean data.jsonl?"),
    "no held-out data": ({}, "job.yaml --eval-prompt-data a /nowhere/a.csv", "/nowhere/a.csv: there is no such file"),
    "broken row": ({"data.jsonl": '{"prompt": "a", "label": "b"}\n{"prompt": \n'}, "job.yaml", "data.jsonl, line 2"),
    "missing column": ({"data.jsonl": '{"question": "a", "answer": "b"}'}, "job.yaml", "has: question, answer"),
    "no reward file": ({}, "job.yaml --custom-rm-path absent.py:f", "there is no Python file"),
    "reward's import": (
        {"r.py": "import absent_rl"},
        "job.yaml --custom-rm-path r.py:f",
        "No module named 'absent_rl'",
    ),
    "run directory": ({}, "job.yaml --run-dir data.jsonl/run", "is not a folder that you can write to"),
}


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_message_before_ray_starts(relax, job, command, case):
    files, arguments, message = BAD_INPUT[case]
    if case == "layout":
        pytest.importorskip("megatron")
    for name, text in files.items():
        Path(name).write_text(text)
    assert message in relax.refusal(command, *arguments.split())
    assert not Path("runs").exists()


def test_slimes_entrypoint_sends_text_raw_unless_it_is_told_otherwise(relax, job):
    def lengths(command):
        Path("run.sh").write_text(f"{command}\n")
        return relax.report("check", "run.sh")["Data"].split()[4]

    assert lengths(f"relax submit {job}") == lengths(f"relax train {job}") == "25"
    assert lengths(f"ray job submit -- python3 -m relax.entrypoints.train {job}") == "6"
    assert lengths(f"python3 -m relax.entrypoints.train {job} --apply-chat-template") == "25"
