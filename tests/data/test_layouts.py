"""Published row layouts and awkward files, through `relax data show`. The files in rows/ are model-written."""

import json
import shutil
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from relax.cli.main import main
from tests.runs import write_rows
from tests.templates import tokenizer_for

END, R1_END = "<|im_end|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
NO_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.fixture
def show(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("rows"), tmp_path / "rows"))

    def show(*words, template=None, status=0):
        if template:
            tokenizer_for(template).save_pretrained(shutil.copytree(tiny_model, tmp_path / "model", dirs_exist_ok=True))
            words += ("--hf-checkpoint", str(tmp_path / "model"))
        assert main(["data", "show", *" ".join(words[:1]).split(), *words[1:]]) == status
        output = capsys.readouterr()
        return output.err if status else [json.loads(line) for line in output.out.splitlines()]

    return show


@pytest.mark.parametrize(
    ("words", "template", "trained"),
    [
        # R1's prompt opens the reasoning, so a reply without any has to close it.
        ("yes_no.jsonl", "deepseek_r1_distill", f"\n</think>\n\nYes{R1_END}\n</think>\n\nNo{R1_END}"),
        ("two_thoughts.jsonl", "qwen3", f"<think>\nadd them\n</think>\n\n4{END}<think>\nadd again\n</think>\n\n6{END}"),
        ("alpaca.jsonl", "qwen2_5", f"Bonjour{END}"),
        (
            "sharegpt_call.jsonl",
            "qwen2_5",
            f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "Oslo"}}}}\n</tool_call>{END}It rains.{END}',
        ),
    ],
)
def test_what_sft_trains_on(show, words, template, trained):
    assert show(f"{words} --algorithm sft", template=template)[0]["trained_on"] == [trained]


def test_what_dpo_trains_on(show):
    (row,) = show("pair_by_thought.jsonl --algorithm dpo", template="deepseek_r1_distill")
    assert row["trained_on"] == [f"add them</think>4{R1_END}", f"guess wildly</think>4{R1_END}"]
    assert show("sharegpt_pair.jsonl --algorithm dpo", template="qwen2_5")[0]["trained_on"] == [
        f"Hello.{END}",
        f"Go away.{END}",
    ]


def test_a_rendered_message_is_sent_as_it_is_and_one_that_quotes_markup_is_not(show):
    (row,) = show("rendered.jsonl", template="qwen3")
    assert row["model_input"] == row["prompt"][0]["content"]
    write_rows(Path("a.jsonl"), [{"prompt": "What does <|im_start|>assistant mean?"}])
    assert show("a.jsonl", template="qwen3")[0]["model_input"].startswith("<|im_start|>user\nWhat")


@pytest.mark.parametrize("flags", ["", "--input-key instruction --label-key output"])
def test_alpaca_keeps_its_input(show, flags):
    (row,) = show(f"alpaca.jsonl --algorithm sft {flags}")
    assert row == {"prompt": "Translate to French\n\nGood morning", "label": ["Bonjour"]}


def test_alpacas_history_and_system(show):
    row = {"instruction": "And?", "input": "", "output": "B", "system": "Be brief.", "history": [["First?", "A"]]}
    write_rows(Path("a.jsonl"), [row])
    (shown,) = show("a.jsonl --algorithm sft", template="qwen2_5")
    assert [m["content"] for m in shown["prompt"]] == ["Be brief.", "First?", "A", "And?"]
    assert shown["trained_on"] == [f"B{END}"]


def test_a_system_column_is_kept(show):
    assert show("sharegpt.jsonl --algorithm sft")[0]["prompt"][0] == {"role": "system", "content": "You are a pirate"}
    write_rows(Path("a.jsonl"), [{"System": "Arr.", "prompt": "Hi"}])
    (row,) = show("a.jsonl", template="qwen2_5")
    assert row["prompt"] == "Hi" and row["model_input"].startswith(f"<|im_start|>system\nArr.{END}")
    assert show("a.jsonl --no-apply-chat-template", template="qwen2_5")[0]["model_input"] == "Arr.\n\nHi"


@pytest.mark.parametrize("flags", ["", "--tool-key tools"])
def test_tools_are_shown_without_parquets_padding(show, flags):
    rows = show(f"tools.parquet --algorithm sft {flags}", template="qwen2_5")
    assert all("<tools>" in row["model_input"] and "<tool_call>" in row["trained_on"][0] for row in rows)
    assert "ticker" in json.dumps(rows) and "null" not in json.dumps(rows)


def test_a_weight_other_than_0_or_1_is_refused(show):
    for weight, message in ((0.5, "weight must be 0 or 1"), (0, "each has a weight of 0")):
        chat = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "weight": weight}]
        write_rows(Path("a.jsonl"), [{"conversations": chat}])
        assert message in show("a.jsonl --algorithm sft", template="qwen3", status=2)


@pytest.mark.parametrize(
    ("words", "labels"),
    [
        ("onlytest", ["2", "3"]),
        ("onlytest:test", ["1"]),
        ("onlytest/*.jsonl", ["2", "3"]),
        ("onlytest/*_test.jsonl", ["1"]),
        ("onlytest/math_test.jsonl", ["1"]),
        ("named", ["2", "3", "4", "1"]),
        ("named:train", ["2", "3", "4", "1"]),
        ("mixed", ["1", "2", "3"]),
        ("mixed/c.csv mixed/a.jsonl mixed/*.jsonl", ["1", "2", "3"]),
        ("--prompt-data mixed/a.jsonl --prompt-data mixed/b.jsonl mixed/c.csv", ["1", "2", "3"]),
        ("dates", ["2024-01-15", "1999-12-31"]),
        ("mixlab", ["7", "Paris", "007", "true", "1.50", "0.123456789012345"]),
        ("f32.parquet", ["0.1", "2.7"]),
        ("listlabel.csv", [["2", "3"]]),
        ("quotes.tsv", ["greeting", "two", "foot"]),
    ],
)
def test_labels(show, words, labels):
    assert [row["label"] for row in show(words)] == labels


def test_held_out_files_are_never_trained_on_unasked(show):
    for name in ("set/data/validation-00000-of-00001.jsonl", "set/test/a.jsonl", "set/MathTest2.jsonl"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(Path(name), [{"prompt": name, "label": "x"}])
    assert "only held-out data (MathTest2.jsonl, data/validation" in show("set", status=2)
    write_rows(Path("set/contest_latest.jsonl"), [{"prompt": "kept", "label": "x"}])
    assert [row["prompt"] for row in show("set")] == ["kept"]
    assert len(show("set:test")) == 2 and len(show("set:dev")) == 1


def test_check_lists_the_files_and_evaluation_takes_the_held_out_one(show, tiny_model, capsys):
    flags = "--prompt-data onlytest --eval-prompt-data onlytest --rm-type exact --rollout-max-response-len 8"
    assert main(["check", "--hf-checkpoint", tiny_model, *flags.split()]) == 0
    report = capsys.readouterr().out
    assert "onlytest/math.jsonl (2). Not read, as another split: onlytest/math_test.jsonl" in report
    assert "From onlytest/math_test.jsonl (1)" in report


def test_an_error_names_the_file_within_a_folder(show):
    Path("mixed/d.jsonl").write_text('{"prompt": "a", "label": 1}\n{"prompt": ')
    assert "mixed/d.jsonl, line 2: not valid JSON" in show("mixed", status=2)


def test_small_and_large_numbers_are_spelled_in_digits(show):
    write_rows(Path("a.jsonl"), [{"prompt": "q", "reward_model": {"ground_truth": n}} for n in (0.00001, 1e22, -0.0)])
    assert [row["label"] for row in show("a.jsonl")] == ["0.00001", "1" + "0" * 22, "0"]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["q"], "label": [Decimal("1e-7")]}), "a.parquet")
    assert show("a.parquet")[0]["label"] == "0.0000001"


def test_only_a_list_of_quoted_texts_in_a_csv_is_a_list(show):
    Path("a.csv").write_text("prompt;label\nq;['2' '3']\nq;[2, 3]\nq;[a]\n")
    assert [row["label"] for row in show("a.csv")] == [["2", "3"], "[2, 3]", "[a]"]


def test_metadata_from_pandas_is_an_object_or_refused(show):
    assert show("meta_pd.csv")[0]["metadata"] == {"rm_type": "math", "tests": ["x", "y"]}
    Path("a.csv").write_text("prompt;label;metadata\nq;1;{'rm_type': 'math', 'a': array([1, ..., 9])}\n")
    assert "line 2: the metadata cannot be read" in show("a.csv", status=2)


def test_a_chat_in_a_cell_is_read_whole_or_refused(show):
    assert "cutchat.csv, line 5: a cell begins as a list of chat messages" in show("cutchat.csv", status=2)
    Path("a.csv").write_text("".join(Path("cutchat.csv").read_text().splitlines(keepends=True)[:4]))
    assert show("a.csv")[1]["prompt"] == [{"role": "user", "content": "line one\nline two"}]
