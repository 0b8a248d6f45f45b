"""What each release stored still opens and resumes, with the flags that it was given."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from relax.cli.main import main
from relax.record import Run
from tests.forked import relax
from tests.releases.record import last_weights, surface

STORED = [
    pytest.param((file.parent, name, flags.split()), id=f"{file.parent.name}-{name}")
    for file in sorted(Path(__file__).parent.glob("*/commands.json"))
    for name, flags in json.loads(file.read_text()).items()
]


@pytest.fixture(params=STORED)
def stored(request, tmp_path, monkeypatch):
    release, name, flags = request.param
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "moved"))
    return name, flags


def rows(text):
    return list(map(json.loads, text.splitlines()))


def test_no_released_name_is_gone():
    released = {name for file in Path(__file__).parent.glob("*/surface.txt") for name in file.read_text().splitlines()}
    assert released and not released - set(surface())


def test_it_opens_whole(stored, capsys):
    name, _ = stored

    def output(*words):
        assert main(list(words)) == 0
        return capsys.readouterr().out

    assert rows(output("metrics", name)) == rows(Path(f"{name}.metrics.jsonl").read_text())
    assert len(rows(output("samples", name, "--json"))) in (8, 16) and "finished" in output("show", name)
    assert isinstance(json.loads(output("doctor", name, "--json")), list)
    output("report", name)
    assert "reward_mean" in output("eval", name, *["--lora-base", "model"] * ("lora" in name))
    output("export", name, "exported", "--hf-checkpoint", "model")
    start, end = (AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp for folder in ("model", "exported"))
    assert 0 < (end.up_proj.weight - start.up_proj.weight).abs().max() < 0.01


def test_it_resumes_to_where_an_unbroken_run_of_its_release_came(stored):
    name, flags = stored
    before, history = load_file(last_weights(name)), Run.open(name).steps()
    result = relax("train", *flags, "--run-dir", name, "--num-rollout", 3, "--in-process")
    assert result.returncode == 0, result.stderr

    def distance(weights):
        expected = load_file(f"{name}.safetensors")
        return np.sqrt(sum(np.square(weights[key] - expected[key]).sum() for key in expected))

    assert distance(load_file(last_weights(name))) < 0.01 * distance(before)
    assert json.dumps(Run.open(name).steps()[:-1]) == json.dumps(history)  # NaN equals itself only as text.
