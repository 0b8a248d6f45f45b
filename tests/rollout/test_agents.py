"""Agents that use the official `openai` client, over real HTTP."""

import json
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest

from relax.sample import SampleStatus
from tests.rollout.scripted import Scripted, call
from tests.runs import Trained, write_rows

PLAYERS = Path(__file__).with_name("players.py")
PROGRAM = """
import json, sys, openai
row = json.load(sys.stdin)
reply = openai.OpenAI().chat.completions.create(model="gpt", messages=row["messages"]).choices[0].message.content
print("chatter")
print(json.dumps({"response": f"{reply} {sorted(row)}", "reward": 2}))
"""


@pytest.fixture
def play(roomy_model, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return partial(Scripted, roomy_model, tmp_path)


def test_a_tool_loop_is_one_sequence_even_if_the_model_spaces_its_call_oddly(play):
    odd = '<tool_call>{"name":"add","arguments":{"a":2,  "b":3}}</tool_call>'
    run = play([odd, "Five."], "qwen2_5", agent=f"{PLAYERS}:with_tools")

    assert (run.said("tool"), run.sample.response, run.sample.environment_reward) == (["5"], "Five.", 0.5)
    assert run.trained_text() == f"{odd}<|im_end|>Five.<|im_end|>" and not run.sample.continuations


def test_a_stream_adds_up_to_the_completion(play):
    reply = "Both." + call("add", '{"a": 1}') + call("add", '{"a": 2}')
    response = play([reply], agent=f"{PLAYERS}:streaming").sample.response
    assert json.loads(response) == ["Both.", [["add", {"a": 1}], ["add", {"a": 2}]], "tool_calls", len(reply) + 1]


def test_a_rewritten_history_begins_another_sequence(play):
    run = play(["one", "two", "three"], agent=f"{PLAYERS}:forgetful")

    (later,) = run.sample.continuations
    assert (run.trained_text(), run.trained_text(later)) == ("one<|im_end|>two<|im_end|>", "three<|im_end|>")
    assert later.tokens[: -later.response_length].tolist() == run.contexts[2]


def test_nothing_after_a_stop_string_is_shown_or_trained(play):
    run = play(["Act.\nObs: invented"], agent=f"{PLAYERS}:stopping")
    assert (run.sample.response, run.trained_text()) == ("Act.\n", "Act.\nObs:")


def test_an_agent_that_never_ends_is_cut_off(play):
    sample = play("abc", agent=f"{PLAYERS}:endless", max_turns=3).sample
    assert (sample.status, len(sample.continuations)) == (SampleStatus.TRUNCATED, 2)


def test_a_bad_request_gets_its_reason_and_costs_no_turn(play):
    answers = json.loads(play(["Fine."], agent=f"{PLAYERS}:careless", max_turns=1).sample.response)

    assert [status for status, _ in answers] == [400] * 8 + [413, 401, 404, 200]
    causes = ("not JSON", "not JSON", "The body", "messages", '"content"', "n:", "max_tokens", "tools.0", "over", "key")
    assert [cause for cause, (_, message) in zip(causes, answers, strict=False) if cause not in message] == []


def test_a_program_is_an_agent_as_it_stands_and_never_sees_the_label(play, tmp_path):
    (program := tmp_path / "my agent.py").write_text(PROGRAM)
    sample = play(["Hello."], agent_command=shlex.join([sys.executable, str(program)])).sample
    assert (sample.response, sample.environment_reward) == ("Hello. ['messages', 'metadata', 'prompt']", 2)

    failed = play([], agent_command="sh -c 'echo $OPENAI_API_KEY is bad >&2; exit 4'").sample
    assert failed.failure == ("had an agent that ended with status 4", "[hidden] is bad\n")


def test_a_program_gets_the_runs_keys_and_verls_answer_only_if_they_are_named(play, tmp_path, monkeypatch):
    keys = {name: f"{name.lower()}-0123456789" for name in ("GENRM_API_KEY", "WANDB_API_KEY", "SGLANG_API_KEY")}
    for name, value in (keys | {"SEARCH_API_KEY": "the agent's own"}).items():
        monkeypatch.setenv(name, value)
    row = {"prompt": "Go.", "data_source": "gsm8k", "extra_info": {"answer": "4711"}}
    row["reward_model"] = {"ground_truth": "4711"}

    def seen(**options):
        command = shlex.join(["sh", "-c", '(cat; env) > "$0"', str(tmp_path / "seen")])
        play([], agent_command=command, row=row, **options)
        return (tmp_path / "seen").read_text()

    plain = seen()
    assert [word for word in (*keys, '"4711"', "SEARCH_API_KEY") if word in plain] == ["SEARCH_API_KEY"]
    named = seen(agent_env=["WANDB_API_KEY"], metadata_key="extra_info")
    assert [word for word in (*keys, "4711") if word in named] == ["WANDB_API_KEY", "4711"]


def test_an_agent_that_rewrites_its_history_is_trained(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}:"} for n in range(4)])
    options = {"agent": f"{PLAYERS}:forgetful", "rm_type": None, "num_rollout": 8, "rollout_batch_size": 2, "lr": 4e-3}
    run = Trained(hf_checkpoint=tiny_model, prompt_data=rows, **options)

    assert all(sample.continuations for sample in run.samples) and len(run.batches[0].trajectories) >= 32
    assert max(row["logprob_gap_max"] for row in run.steps) < 1e-3
    assert run.ends("reward_mean")[1] > run.ends("reward_mean")[0] + 0.1
