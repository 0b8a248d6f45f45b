import json
import subprocess
import sys

import pytest


def relax(*words):
    command = [sys.executable, "-m", "relax", "data", *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


@pytest.fixture
def sheet(tmp_path):
    path = tmp_path / "my sheet.csv"
    path.write_text("Question;Answer\r\nCafé?;007\r\nTwo?;2\r\n", encoding="utf-8-sig", newline="")
    return path


def test_show_prints_one_object_a_row(sheet):
    result = relax("show", sheet, "--input-key", "question", "--label-key", "answer")
    assert (result.returncode, result.stderr) == (0, "")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert rows == [{"prompt": "Café?", "label": "007"}, {"prompt": "Two?", "label": "2"}]


def test_show_with_a_model_prints_what_it_sees(sheet, tiny_model):
    flags = ["--input-key", "question", "--limit", 1, "--rollout-max-prompt-len", 20]
    result = relax("show", sheet, "--hf-checkpoint", tiny_model, *flags)
    assert json.loads(result.stdout) == {
        "prompt": "Café?",
        "label": None,
        "model_input": "<|im_start|>user\nCafé?<|im_end|>\n<|im_start|>assistant\n",
        "prompt_tokens": 25,
        "over_long": True,
    }
    assert "No row has a label. Name the column with --label-key; there are: Question, Answer." in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["show", "{}"], "line 2: there is no column 'prompt'. The row has: Question, Answer."),
        (["show", "{}", "--input-kye", "a"], "Did you mean --input-key?"),
        (["{}"], "relax data show FILE"),
        (["show"], "relax data show FILE"),
    ],
)
def test_bad_input_is_one_line_and_status_2(sheet, words, message):
    result = relax(*(word.format(sheet) for word in words))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_data_and_rewards_load_neither_torch_nor_transformers():
    code = "import sys, relax.cli.data, relax.data.stream, relax.rewards.runner; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "ray", "sympy", "pyarrow"} & set(modules)
