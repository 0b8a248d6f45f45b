"""Demonstrations, pairs and scored responses, as a trainer gets them."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from relax.cli.main import main
from relax.errors import UsageError
from tests.runs import Trained, plan_of, write_rows
from tests.tiny import real_template, save_tiny_model, tiny_tokenizer

END = "<|im_end|>"
HH = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: A colour?\n\nAssistant:"


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture
def read(roomy_model, tmp_path):
    def examples(rows, algorithm="sft", template=None, **options):
        model, tokenizer = shutil.copytree(roomy_model, tmp_path / "model", dirs_exist_ok=True), tiny_tokenizer()
        tokenizer.chat_template = real_template(template) if template else tokenizer.chat_template
        tokenizer.save_pretrained(model)
        file = write_rows(tmp_path / "rows.jsonl", rows)
        plan = plan_of(hf_checkpoint=str(model), prompt_data=file, algorithm=algorithm, **options)
        return tokenizer, [example for row in plan.prompts for example in row.examples]

    return examples


def trained(tokenizer, example):
    return tokenizer.decode(example.tokens[example.targets].tolist())


@pytest.mark.parametrize("template", [None, "qwen2_5", "qwen3"])
def test_ids_are_the_whole_template_and_only_the_assistant_carries_a_loss(read, template):
    messages = [{"role": "system", "content": "Yes"}, *chat("Say Yes", "Yes", "Café? Yes", "Nön.")]
    tokenizer, examples = read([{"messages": messages}], template=template)

    assert examples[-1].tokens.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    assert len(examples) == 1 + (template == "qwen3")  # It drops the first reply's reasoning from the second's prompt.
    thought = "<think>\n\n</think>\n\n" * (template == "qwen3")
    assert "".join(trained(tokenizer, example) for example in examples) == f"{thought}Yes{END}{thought}Nön.{END}"


def test_a_call_is_trained_and_its_results_are_not(read):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    made = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}] * 2}
    messages = [*chat("Go."), made, *[{"role": "tool", "content": "77"}] * 2, {"role": "assistant", "content": "Ok."}]
    tokenizer, (example,) = read([{"messages": messages, "tools": tools}], template="qwen2_5", tool_key="tools")

    assert example.tokens.tolist() == tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)
    written = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert trained(tokenizer, example) == f"{written}\n{written}{END}Ok.{END}"


def test_every_form_of_a_demonstration_gives_the_same_tokens(read):
    share_gpt = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]
    rows = [{"messages": chat("Q", "7")}, {"prompt": "Q", "completion": 7}, {"user_input": "Q", "completion": "7"}]
    rows += [{"conversations": share_gpt}, {"prompt": chat("Q"), "completion": chat("Q", "7")[1:]}]
    _, examples = read(rows)
    assert len(examples) == 5 and len({(e.tokens.tobytes(), e.targets.tobytes()) for e in examples}) == 1


def test_plain_text_is_trained_with_its_eos_although_that_is_the_padding_too(read):
    tokenizer, (example,) = read([{"prompt": "Q:", "completion": " A"}], apply_chat_template=False)
    assert (tokenizer.decode(example.tokens.tolist()), trained(tokenizer, example)) == (f"Q: A{END}", f" A{END}")


def test_a_pair_is_trained_where_it_differs_in_every_form(read):
    shared = ("Hi.", "Hello.", "A colour?")
    rows = [{"chosen": f"{HH} Red.", "rejected": f"{HH} No."}, {"prompt": HH, "chosen": "Red.", "rejected": "No."}]
    rows += [{"chosen": chat(*shared, "Red."), "rejected": chat(*shared, "No.")}]
    tokenizer, examples = read(rows, "dpo")

    assert [trained(tokenizer, example) for example in examples] == [f"Red.{END}", f"No.{END}"] * 3
    expected = tokenizer.apply_chat_template(chat(*shared, "Red."), return_dict=False)
    assert [example.tokens.tolist() for example in examples[::2]] == [expected] * 3


def test_a_score_of_0_stays_0_and_a_null_is_refused(read):
    rows = [{"user_input": "Q", "completion": "A", "score": score} for score in (0, "0", 4.5, None)]
    assert [example.fields["scores"].tolist() for example in read(rows[:3], "reward")[1]] == [[0], [0], [4.5]]
    with pytest.raises(UsageError, match=r"line 4: the score is null. `relax judge`"):
        read(rows, "reward")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("Q")}, "no message of the assistant"),
        ({"messages": chat("Q", "A")[1:]}, "prompt is missing"),
        ({"prompt": "Q", "completion": " "}, "completion is empty"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "wrong schema"),
    ],
)
def test_a_bad_demonstration_names_its_row(read, row, message):
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        read([{"messages": chat("Q", "A")}, row])


def test_converting_a_preference_set_gives_each_stage_its_rows(read, tmp_path):
    rows = [{"chosen": f"{HH} {good}", "rejected": f"{HH} No."} for good in ("Red.", "Blue.")]
    assert main(["data", "convert", write_rows(tmp_path / "hh.jsonl", rows), str(tmp_path / "out")]) == 0
    stages = {f.stem: list(map(json.loads, f.read_text().splitlines())) for f in (tmp_path / "out").iterdir()}

    assert stages["prompts"] == [{"prompt": chat("Hi.", "Hello.", "A colour?")}]
    tokenizer, examples = read(stages["actor"])
    assert [trained(tokenizer, example) for example in examples] == [f"Red.{END}", f"Blue.{END}"]
    assert [e.tokens.tolist() for e in read(stages["reward"], "reward")[1]] == [
        e.tokens.tolist() for e in read(rows, "reward")[1]
    ]


def test_a_side_of_several_sequences_is_one_side_of_the_dpo_loss(roomy_model, tmp_path):
    model, tokenizer = shutil.copytree(roomy_model, tmp_path / "model"), tiny_tokenizer()
    tokenizer.chat_template = real_template("qwen3")
    tokenizer.save_pretrained(model)
    reference = save_tiny_model(tmp_path / "reference", seed=1, max_position_embeddings=4096)
    sides = [chat("Q", "a", "R", "b", "S", "c"), chat("Q", "d", "R", "e")]
    rows = write_rows(tmp_path / "a.jsonl", [{"chosen": sides[0], "rejected": sides[1]}] * 2)
    options = {"algorithm": "dpo", "num_rollout": 1, "rollout_batch_size": 2, "max_tokens_per_gpu": 64}
    (step,) = Trained(hf_checkpoint=str(model), ref_load=reference, prompt_data=rows, **options).steps

    def log_prob(folder, side):
        network, total = AutoModelForCausalLM.from_pretrained(folder), 0.0
        for end in range(2, len(side) + 1, 2):
            start = len(tokenizer.apply_chat_template(side[: end - 1], add_generation_prompt=True, return_dict=False))
            ids = torch.tensor(tokenizer.apply_chat_template(side[:end], return_dict=False)[:-1])
            total += (
                network(ids[None]).logits[0].log_softmax(-1)[range(start - 1, len(ids) - 1), ids[start:]].sum().item()
            )
        return total

    chosen, rejected = (log_prob(model, side) - log_prob(reference, side) for side in sides)
    assert (step["pairs"], step["pair_margin"]) == (2, pytest.approx(0.1 * (chosen - rejected), abs=1e-3))
    assert step["loss"] == pytest.approx(np.logaddexp(0, -0.1 * (chosen - rejected)), abs=1e-3)
