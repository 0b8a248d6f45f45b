"""--load, --save-hf and `relax export`, on a stored run."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from relax.cli.main import main

RELEASE = Path(__file__).parents[1] / "releases" / "0.1.0"


@pytest.fixture
def relax(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))

    def run(command, *words):
        flags = json.loads(Path("commands.json").read_text())["grpo"].split() if command != "export" else []
        return main([command, *flags, *words]), "".join(capsys.readouterr())

    return run


def last():
    return max(Path("grpo/checkpoints").glob("step-*"))


def test_load_is_used_or_refused(relax):
    Path("empty").mkdir()
    for load, problem in {"gpro": "does not exist", "empty": "holds no checkpoint"}.items():
        status, said = relax("check", "--run-dir", "new", "--load", load)
        assert (status, f"--load {load} {problem}" in said) == (2, True)
    for load in ("grpo", "grpo/checkpoints", str(last())):
        status, said = relax("check", "--run-dir", "new", "--load", load)
        assert (status, last().name in said) == (0, True), said
    assert relax("check", "--run-dir", "new", "--load", "new")[0] == 0


def test_save_hf_of_a_finished_run_holds_its_weights_or_is_refused(relax):
    finished = ("--run-dir", "grpo", "--num-rollout", str(int(last().name[5:])))
    assert [relax("train", *finished, "--save-hf", "out")[0] for _ in range(2)] == [0, 0]
    assert Path("out/model.safetensors").read_bytes() == (last() / "model/model.safetensors").read_bytes()
    status, said = relax("train", *finished, "--save-hf", shutil.copytree("model", "older"))
    assert (status, "does not hold the weights of" in said) == (2, True)


def test_a_path_that_cannot_be_written_fails_the_check(relax):
    status, said = relax("check", "--run-dir", "new", "--save-hf", "rows.jsonl/out")
    assert (status, "--save-hf: cannot write rows.jsonl/out" in said) == (2, True)


def test_an_export_follows_a_link_the_umask_and_dtype(relax):
    Path("real").mkdir()
    Path("link").symlink_to("real")
    before = os.umask(0o022)
    try:
        assert relax("export", "grpo", "link", "--dtype", "bfloat16")[0] == 0
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in Path("real").iterdir()} == {0o644}
    expected = {name: value.bfloat16() for name, value in load_file(last() / "model/model.safetensors").items()}
    torch.testing.assert_close(load_file("real/model.safetensors"), expected, rtol=0, atol=0)
