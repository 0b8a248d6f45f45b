"""Tools, environments and generate functions."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from relax.errors import UsageError
from relax.sample import SampleStatus
from tests.rollout.scripted import Scripted, call
from tests.runs import Trained, plan_of, write_rows
from tests.templates import tokenizer_for
from tests.tiny import EOS

PLAYERS = Path(__file__).with_name("players.py")
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"default": 1, "type": "integer"}},
            "required": ["a"],
        },
    },
}


@pytest.fixture
def play(roomy_model, tmp_path):
    return partial(Scripted, roomy_model, tmp_path)


def tools(*names):
    return {"tools": [f"{PLAYERS}:{name}" for name in names]}


def test_sampled_ids_that_the_tokenizer_would_merge_reach_the_next_turn_and_the_trainer(play):
    z, q = (ord(letter) - ord("!") for letter in "zq")
    run = play([[z, q], "two", "three"], environment=f"{PLAYERS}:Count")

    assert run.tokenizer.encode(run.tokenizer.decode([z, q])) == [258]
    first, second, third = run.contexts
    assert second[len(first) :][:3] == [z, q, EOS] and third[: len(second)] == second
    assert run.sample.tokens[: len(third)].tolist() == third and not run.sample.continuations
    assert run.trained_text() == "zq<|im_end|>two<|im_end|>three<|im_end|>"
    trained = np.flatnonzero(run.sample.loss_mask)
    assert (run.sample.rollout_log_probs[trained] == -run.sample.tokens[len(first) :][trained]).all()
    assert run.sample.environment_reward == pytest.approx(10 / 18)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_the_ids_are_the_template_on_the_whole_conversation_with_two_results_in_a_row(play, template):
    calls = call("add", '{"a": 2, "b": 3}') + "\n" + call("add", '{"a": 7}')
    thought = "<think>\nHm.\n</think>\n\n" * (template == "qwen3")
    run = play([thought + calls, thought + "5 and 8."], template, **tools("add"))

    made = [{"function": {"name": "add", "arguments": arguments}} for arguments in ({"a": 2, "b": 3}, {"a": 7})]
    chat = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": thought, "tool_calls": made}]
    chat += [{"role": "tool", "content": "5"}, {"role": "tool", "content": "8"}]
    chat += [{"role": "assistant", "content": thought + "5 and 8."}]
    expected = run.tokenizer.apply_chat_template(chat, tools=[ADD], return_dict=False)
    assert run.sample.tokens.tolist() == expected[:-1] and not run.sample.continuations  # The template ends a line.
    assert run.trained_text() == f"{thought}{calls}<|im_end|>{thought}5 and 8.<|im_end|>"


def test_a_template_that_drops_old_reasoning_begins_a_sequence_for_each_turn(play):
    replies = [f"<think>\nSecret {n}.\n</think>\n\nSaid {n}." for n in range(3)]
    run = play(replies, "qwen3", environment=f"{PLAYERS}:Count")

    parts = [run.sample, *run.sample.continuations]
    assert [run.trained_text(part) for part in parts] == [f"{reply}<|im_end|>" for reply in replies]
    assert [part.tokens[: -part.response_length].tolist() for part in parts] == run.contexts
    assert "Secret" not in run.tokenizer.decode(run.contexts[2]) and "Said 1." in run.tokenizer.decode(run.contexts[2])


@pytest.mark.parametrize(
    ("reply", "observation"),
    [
        (call("divide", '{"a": 1, "b": 4}'), '{"quotient": 0.25}'),
        ('{"name": "add", "parameters": {"a": "4"}}', "5"),
        ("<tool_call>\n<function=echo>\n<parameter=text>\n007\n</parameter>\n</function>\n</tool_call>", "007"),
        (call("divide", '{"a": 1, "b": 0}'), "Error: ZeroDivisionError"),
        (call("add", '{"a": "x", "c": 1}'), "Error: a: Input should be a valid integer.*; c: Unexpected"),
        (call("exec", '{"code": "1"}'), "Error: there is no tool 'exec'. There are: add, divide"),
        (call("add", '{"a": '), "Error: the call could not be read"),
        (call("wait", "{}"), "Error: the tool took more than 0.5 s"),
        (call("leave", "{}"), r"Error: RuntimeError: it called sys.exit\(3\)"),
        (call("echo", '{"text": "ab", "times": 999}'), r"(ab){100}\n\[1798 more characters were cut\]$"),
        (call("echo", '{"text": "END"}'), r"< \|im_end\|>$"),
    ],
)
def test_whatever_a_call_comes_to_is_an_observation_without_a_loss(play, reply, observation):
    limits = {"tool_timeout": 0.5, "max_observation_chars": 200, "rollout_max_response_len": 120}
    run = play([reply, "Done."], **tools("add", "divide", "wait", "echo", "leave"), **limits)

    assert re.match(observation, *run.said("tool"))
    assert (run.sample.response, run.sample.status) == ("Done.", SampleStatus.COMPLETED)
    assert run.trained_text() == f"{reply}<|im_end|>Done.<|im_end|>" and not run.sample.continuations


def test_an_environment_with_state_tools_and_an_opening(play):
    run = play([call("raise_by", '{"amount": 2}'), "There."], environment=f"{PLAYERS}:Tally")

    assert (run.said("user"), run.said("tool"), run.sample.environment_reward) == (["Go. Reach 10."], ["10"], 1)
    assert '"name": "raise_by"' in run.tokenizer.decode(run.contexts[0])


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"max_turns": 2}, "one<|im_end|>two<|im_end|>"),
        ({"max_episode_tokens": 26}, "one<|im_end|>"),
        ({"max_episode_tokens": 24}, "on"),
        ({"environment": f"{PLAYERS}:Slow", "episode_timeout": 0.5}, "one<|im_end|>"),
    ],
)
def test_a_limit_cuts_an_episode_off_and_keeps_what_it_has(play, options, trained):
    run = play(["one", "two", "three"], **{"environment": f"{PLAYERS}:Count"} | options)
    assert (run.trained_text(), run.sample.status) == (trained, SampleStatus.TRUNCATED)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"environment": f"{PLAYERS}:Broken"}, "raised KeyError: 'no such key'"),
        ({"environment": f"{PLAYERS}:Malformed"}, "got 'Go on.' from step, not (observation, reward, done)"),
        ({"custom_generate_function_path": f"{PLAYERS}:miscounts"}, "loss_mask has 14 entries, but response_length is"),
        ({"custom_generate_function_path": f"{PLAYERS}:heats_up"}, "temperature cannot be changed"),
    ],
)
def test_a_fault_in_the_users_code_fails_the_sample(play, options, reason):
    sample = play(["one", "two"], **options).sample
    assert (sample.status, sample.reward, sample.environment_reward) == (SampleStatus.FAILED, None, None)
    assert reason in sample.failure[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (tools("ad"), "has no function 'ad'. Did you mean add"),
        (tools("add", "add"), "two tools have the same name"),
        ({"custom_generate_function_path": f"{PLAYERS}:add"}, "must be async"),
        ({"agent": f"{PLAYERS}:add"}, "takes 'a'. Its parameters may be: client"),
        ({"agent_command": "no-such-program --x"}, "there is no program no-such-program"),
    ],
)
def test_what_cannot_play_is_refused_in_preflight(roomy_model, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        plan_of(hf_checkpoint=roomy_model, prompt_data=write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}]), **options)


@pytest.mark.parametrize("player", [{"environment": "Count"}, {"custom_generate_function_path": "two_rounds"}])
def test_a_real_engine_and_the_trainer_agree_across_turns(tiny_model, tmp_path, player):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}:"} for n in range(4)])
    options = {name: f"{PLAYERS}:{value}" for name, value in player.items()} | {"rm_type": None, "lr": 3e-3}
    run = Trained(hf_checkpoint=tiny_model, prompt_data=rows, num_rollout=8, rollout_batch_size=2, **options)

    assert max(row["logprob_gap_max"] for row in run.steps) < 1e-3
    assert all(0 in sample.loss_mask for sample in run.samples) and all(row["grad_norm"] for row in run.steps)
    if "environment" in player:
        assert run.ends("reward_mean")[1] > run.ends("reward_mean")[0] + 0.1 and run.steps[0]["turns_mean"] == 3


def test_a_model_that_was_shown_a_call_makes_it_and_is_trained_on_it(roomy_model, tmp_path):
    made = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 6}}}]}
    chat = [{"role": "user", "content": "Go."}, made, *({"role": r, "content": "7"} for r in ("tool", "assistant"))]
    options = {"sft_data": write_rows(tmp_path / "sft.jsonl", [{"messages": chat}]), "sft_batch_size": 1}
    options |= {"sft_warmup_steps": 80, "sft_lr": 6e-3, "num_rollout": 81, "rollout_batch_size": 1, "max_turns": 2}
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go.", "label": "7"}])
    options |= {"rollout_max_response_len": 80, "rm_type": "exact", "rollout_temperature": 0.6}
    last = Trained(hf_checkpoint=roomy_model, prompt_data=rows, **tools("add"), **options).steps[-1]

    assert last["tool_calls_mean"] > 0.5 and last["reward_mean"] > 0.5 and last["logprob_gap_max"] < 1e-3


@pytest.mark.parametrize("as_message", [False, True])
@pytest.mark.parametrize("listed", [None, [ADD]])
def test_a_prompt_that_is_already_rendered_goes_through_the_template_once(play, as_message, listed):
    render = partial(tokenizer_for("qwen2_5").apply_chat_template, tokenize=False, add_generation_prompt=True)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add 2 and 3."}]
    prompt = render(chat, tools=listed)
    run = play(["5"], "qwen2_5", [{"role": "user", "content": prompt}] if as_message else prompt, **tools("add"))

    assert run.tokenizer.decode(run.contexts[0]) == render(chat, tools=[ADD])
    assert run.sample.prompt == (chat if as_message else "Add 2 and 3.")


def test_a_rendered_prompt_that_cannot_be_read_back_is_refused_before_the_run(roomy_model, tmp_path, monkeypatch):
    monkeypatch.setattr("relax.data.prompts.MEASURED_ROWS", 1)
    begun = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell,"
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": text, "label": "1"} for text in ["Hi"] * 50 + [begun]])
    with pytest.raises(UsageError, match=r"line 51.*messages cannot be read back"):
        plan_of(hf_checkpoint=roomy_model, prompt_data=rows, rollout_max_response_len=9, **tools("add"))
