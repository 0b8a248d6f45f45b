"""Replies as models really write them, which may differ from what their templates write."""

import json
import shutil
from pathlib import Path

import pytest

from relax.backends.models import stop_token_ids
from relax.chat.format import ChatFormat
from relax.errors import UsageError
from tests.runs import plan_of, write_rows
from tests.templates import tokenizer_for
from tests.tiny import CHAT_TEMPLATE, EOS, real_template, tiny_tokenizer

PARAMETERS = {"properties": {"a": {"type": "integer"}, "s": {"$ref": "#/$defs/S"}}, "$defs": {"S": {"enum": ["1"]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
F = {"name": "f", "arguments": {"a": 1}}
HERMES = f"<tool_call>\n{json.dumps(F)}\n</tool_call>"
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
HARMONY = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}'


def read(name, text, **variables):
    form = ChatFormat(tokenizer_for(name), variables)
    return form.read(text, form.template.render([{"role": "user", "content": "Use <think> tags."}], TOOLS), TOOLS)


@pytest.mark.parametrize(
    ("name", "text", "answer", "calls"),
    [
        ("qwen3", f"<think>Maybe {HERMES}", "", []),
        ("qwen3", f"<think>{HERMES}</think>No.", "No.", []),
        ("qwen3", "<think>a</think>b</think>c", "b</think>c", []),
        ("qwen3", "Hidden?</think>c", "Hidden?</think>c", []),
        ("qwen3", f"So.\n{HERMES}\n<tool_call>{{oops</tool_call>{HERMES}", "So.", [F, None, F]),
        ("qwen3_5_think", f"Maybe {HERMES}", "", []),
        ("qwen3_5_think", f"Hm.</think>\n\n{HERMES}", "", [F]),
        ("qwen3_5_nothink", "<think>Hidden?</think>c", "<think>Hidden?</think>c", []),
        ("qwen2_5", "<think>Hidden?</think>c", "<think>Hidden?</think>c", []),
        ("qwen2_5", f"<think>{HERMES}", f"<think>{HERMES}", []),
        ("qwen2_5", '{"name": "Ann"}', '{"name": "Ann"}', []),
        ("qwen2_5", "[TOOL_CALLS]f[ARGS]{}", "[TOOL_CALLS]f[ARGS]{}", []),
        ("deepseek_r1_distill", "Maybe 12? No", "", []),
        ("olmo3_think", "Maybe 12? No", "", []),
        ("gptoss", f"{ANALYSIS}Maybe 12{NEXT}", "", []),
        ("gptoss", f"{ANALYSIS}{HARMONY}", "", []),
        ("gptoss", f"{ANALYSIS}Hm.{NEXT}{HARMONY}", "", [F]),
        ("gptoss", f"{ANALYSIS}Hm.{NEXT}<|channel|>final<|message|>13", "13", []),
        ("mistral_medium_3_5", '[THINK][TOOL_CALLS]f[ARGS]{"a": 1}', "", []),
        ("mistral_medium_3_5", f"[THINK]Hm.[/THINK][TOOL_CALLS] [{json.dumps(F)}, {json.dumps(F)}]", "", [F, F]),
        ("gemma4", "<|channel>thought\n<|tool_call>call:f{a:1}<tool_call|>", "", []),
        ("llama3_1", '<|python_tag|>{"name": "f", "parameters": {"a": 1}}', "", [F]),
        ("olmo3_instruct", "<function_calls>f(a=1)\nf(a=1)</function_calls>", "", [F, F]),
        ("olmo3_instruct", "<function_calls>f(a=open(1))</function_calls>", None, [None]),
        (
            "glm4moe",
            "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            "",
            [{"name": "f", "arguments": {"s": "1"}}],
        ),
    ],
)
def test_only_what_follows_the_reasoning_counts(name, text, answer, calls):
    reply = read(name, text)
    assert (reply.answer, reply.calls) == (text if answer is None else answer, calls)


def test_markers_that_no_table_knows_come_from_the_template():
    tokenizer = tiny_tokenizer()
    thought = "{% if m.reasoning_content %}<hm>{{ m.reasoning_content }}</hm>{% endif %}"
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ m['content'] }}", thought + "{{ m['content'] }}")
    form = ChatFormat(tokenizer)
    assert [form.read(text, "<|im_start|>assistant\n").answer for text in ("<hm>4", "<hm>4</hm>5")] == ["", "5"]


def test_phi_4_mini_gets_its_tools_in_its_own_place_and_calls_in_its_own_form():
    tokenizer = tokenizer_for("phi4_mini")
    tokenizer.add_tokens(["<|tool_call|>", "<|/tool_call|>"])
    prompt = (form := ChatFormat(tokenizer)).template.render([{"role": "user", "content": "Go."}], TOOLS)
    assert f"<|tool|>{json.dumps([TOOLS[0]['function']])}<|/tool|>" in prompt
    assert form.read(f"<|tool_call|>[{json.dumps(F)}]<|/tool_call|>", prompt, TOOLS).calls == [F]


def test_an_unknown_call_syntax_is_refused_unless_the_model_describes_it(roomy_model, tmp_path):
    model, tokenizer = shutil.copytree(roomy_model, tmp_path / "model"), tiny_tokenizer()
    calls = "{% for c in m.tool_calls %}@@{{ c.function.name }}:{{ c.function.arguments | tojson }}@@{% endfor %}"
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<|im_end|>", calls + "<|im_end|>")
    tokenizer.save_pretrained(model)
    options = {"hf_checkpoint": str(model), "prompt_data": write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}])}
    options["tools"] = [f"{Path(__file__).parents[1]}/rollout/players.py:add"]
    with pytest.raises(UsageError, match=r"cannot use tools: .* writes a tool call as '@@f:.*cannot read back"):
        plan_of(**options)

    field = {"open_pattern": r"@@(?P<name>\w+):", "close": "@@", "content": "json", "repeats": True}
    field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field, "content": {}}}
    tokenizer.save_pretrained(model)
    reply = plan_of(**options).task.format.read('So. @@f:{"a": 1}@@', "", TOOLS)
    assert (reply.answer, reply.calls) == ("So.", [F])


def test_stop_tokens_come_from_every_place_and_none_is_ordinary(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<end_of_turn>", "<start_of_turn>", "<nested>", "\n\n"])
    turn, nested, breaks = tokenizer.convert_tokens_to_ids(["<end_of_turn>", "<nested>", "\n\n"])
    tokenizer.chat_template = real_template("gemma3")
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 2, "text_config": {"eos_token_id": [nested]}}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [breaks]}))
    assert stop_token_ids(str(tmp_path), tokenizer) == {EOS, turn, nested}
    tokenizer.chat_template = "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n\n{% endfor %}### assistant:"
    assert stop_token_ids(str(tmp_path), tokenizer) == {EOS, nested}


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gptoss", "<|return|> <|call|>"),
        ("glm4moe", "<|user|> <|observation|>"),
        ("gemma4", "<turn|> <|tool_response>"),
        ("phi3", "<|end|>"),
        ("cohere2", "<|END_OF_TURN_TOKEN|>"),
        ("olmo3_instruct", "<|im_end|>"),
        ("llama3_1_v2", "<|eot_id|>"),
    ],
)
def test_a_templates_stop_tokens(name, tokens):
    tokenizer = tokenizer_for(name)
    assert ChatFormat(tokenizer).stop_token_ids() == set(tokenizer.convert_tokens_to_ids([*tokens.split(), "<EOS>"]))
