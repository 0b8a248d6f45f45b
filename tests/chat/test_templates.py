"""Every chat template that TRL ships. The expected prompts come from transformers' own rendering."""

import random

import pytest
from jinja2 import TemplateError

from relax.chat import prompts
from relax.chat.format import ChatFormat
from relax.config.data import DataSettings
from relax.data.columns import Row
from relax.data.encoding import PromptEncoder
from relax.data.examples import demonstrations
from tests.templates import NAMES, tokenizer_for
from tests.tiny import real_template, tiny_tokenizer

PROPERTIES = {
    "text": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Any."},
    **{name: {"type": kind, "description": "Any."} for name, kind in (("n", "integer"), ("from", "boolean"))},
    "rows": {"type": "array", "items": {"type": "object"}, "description": "Any."},
}
TOOLS = [
    {"type": "function", "function": {"name": "get-row", "parameters": {"type": "object", "properties": PROPERTIES}}}
]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "get-row", "arguments": arguments}}


# Only the words that are to carry a loss are upper case.
CHATS = {
    "one turn": [said("user", "asked1"), said("assistant", "SAID1")],
    "several": [
        said("system", "told0"),
        said("user", "asked1"),
        said("assistant", "SAID1"),
        said("user", "asked2"),
        said("assistant", "skipped2", weight=0),
        said("user", "asked3"),
        said("assistant", "SAID3"),
    ],
    "reasoning": [
        said("user", "asked1"),
        said("assistant", "SAID1", reasoning_content="THOUGHT1"),
        said("user", "asked2"),
        said("assistant", "<think>THOUGHT2</think>SAID2"),
    ],
    "tools": [
        said("user", "asked1"),
        said("assistant", "SAID1", thinking="THOUGHT1", tool_calls=[call(text="ARG1"), call(text="ARG2")]),
        said("tool", "result1"),
        said("tool", "result2"),
        said("assistant", "", tool_calls=[call(text="ARG3")]),
        said("tool", "result3"),
        said("assistant", "SAID2"),
        said("user", "asked2"),
        said("assistant", "SAID3"),
    ],
}


def sequences(encoder, chat, tools=()):
    first = next(place for place, message in enumerate(chat) if message["role"] == "assistant")
    (response,) = demonstrations(encoder, Row(chat[:first], [chat[first:]], {}), tools)
    return list(response)


def replies(sequences):
    """The tokens before each run of targets, and those of the run."""
    for sequence in sequences:
        tokens, targets = sequence.tokens.tolist(), set(sequence.targets.tolist())
        for start in sorted(place for place in targets if place - 1 not in targets):
            end = next(place for place in range(start, len(tokens) + 1) if place not in targets)
            yield tokens[:start], tokens[start:end]


def generation_prompt(tokenizer, chat):
    text = ""
    for messages in (chat, [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]):
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (TemplateError, TypeError):
            continue
        if chat[-1]["content"] in text:
            break
    return tokenizer.encode(text, add_special_tokens=False)


def test_trl_still_ships_them():
    assert len(NAMES) >= 100


@pytest.mark.parametrize("name", NAMES)
def test_every_reply_carries_a_loss_and_nothing_else_does(name):
    bare = tiny_tokenizer()  # It has no token for most templates' end of a turn.
    bare.chat_template, bare.bos_token = real_template(name), "<|im_start|>"
    for tokenizer in (tokenizer_for(name), bare):
        encoder = PromptEncoder(tokenizer, DataSettings())
        stops = encoder.format.stop_token_ids()
        assert all(len(tokenizer.decode([token])) > 3 for token in stops)
        for kind, chat in CHATS.items():
            found = list(replies(sequences(encoder, chat, TOOLS * (kind == "tools"))))
            trained, last_context = (
                "".join(tokenizer.decode(reply) for _, reply in found),
                tokenizer.decode(found[-1][0]),
            )
            for word in (f"{stem}{n}" for stem in ("SAID", "THOUGHT", "ARG") for n in range(4)):
                assert trained.count(word) == str(chat).count(word), (kind, word, trained)
            for word in (f"{stem}{n}" for stem in ("asked", "told", "result", "skipped") for n in range(4)):
                assert word not in trained and (word in last_context) == (word in str(chat)), (kind, word)
            assert all(reply[-1] in stops and not stops & set(reply[:-1]) for _, reply in found), kind
            assert ("get-row" in tokenizer.decode(found[0][0])) == (kind == "tools")


@pytest.mark.parametrize("name", NAMES)
def test_a_reply_that_also_stands_in_the_question_follows_its_own_prompt(name):
    tokenizer, rng = tokenizer_for(name), random.Random(name)
    encoder, words = PromptEncoder(tokenizer, DataSettings()), ["Yes", "No", "a", "user", "assistant", "think", "é"]
    for _ in range(4):
        chat = []
        for _ in range(rng.randint(1, 4)):
            question = rng.choices(words, k=4)
            chat += [said("user", " ".join(question)), said("assistant", " ".join(question[rng.randint(0, 3) :]))]
        found = list(replies(sequences(encoder, chat)))
        assert len(found) == len(chat) // 2
        for number, (context, reply) in enumerate(found):
            assert context == generation_prompt(tokenizer, chat[: 2 * number + 1])
            read = encoder.format.read(tokenizer.decode(reply[:-1]), tokenizer.decode(context))
            assert (read.reasoning.strip(), read.answer.strip()) == ("", chat[2 * number + 1]["content"])


@pytest.mark.parametrize("name", NAMES)
def test_a_call_reads_back_with_the_types_of_its_schema(name):
    form = ChatFormat(tokenizer := tokenizer_for(name))
    assert form.call_problem is None
    prompt = form.template.render([said("user", "Go.")], TOOLS)
    for arguments in ({"text": "123", "n": 7, "from": True}, {"text": "a <b>\n{c}, d=(1)", "rows": [{"k": 1.5}]}, {}):
        (message,) = form.template.standard([said("assistant", "", tool_calls=[call(**arguments)])])
        written = tokenizer.decode(tokenizer.encode(form.write(message, prompt, TOOLS))[:-1])
        reply = form.read(written, prompt, TOOLS)
        assert (reply.calls, reply.answer.strip()) == ([call(**arguments)["function"]], ""), written


@pytest.mark.parametrize("name", NAMES)
def test_the_prompts_of_a_long_conversation_are_the_templates_own(name, monkeypatch):
    monkeypatch.setattr(prompts, "FULL_RENDER_LIMIT", 4)
    template = ChatFormat(tokenizer_for(name)).template
    chat = template.standard([said("system", "Hm."), *CHATS["tools"], *CHATS["reasoning"], *CHATS["tools"]])
    for place, prompt in prompts.prompts_before_replies(chat, lambda messages: template.render(messages, TOOLS)):
        assert prompt == template.render(chat[:place], TOOLS)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "deepseek_r1_distill", "gptoss"])
@pytest.mark.parametrize("agent", [False, True])
def test_the_work_on_a_conversation_is_linear_in_its_turns(name, agent, monkeypatch):
    tokenizer, work = tokenizer_for(name), []
    render, encode = tokenizer.apply_chat_template, tokenizer._encode_plus
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda m, **k: work.append(20 * len(m)) or render(m, **k))
    monkeypatch.setattr(tokenizer, "_encode_plus", lambda text, **k: work.append(len(text)) or encode(text, **k))
    encoder, totals = PromptEncoder(tokenizer, DataSettings()), []
    for turns in (100, 400):
        chat = [said("user", "Go.")]
        for n in range(turns):
            reply = said("assistant", f"A{n}", reasoning_content="Hm.", tool_calls=[call(n=n)] * agent)
            chat += [reply, said("tool" if agent else "user", f"Q{n}")]
        work.clear()
        found = sequences(encoder, chat, TOOLS * agent)
        totals.append(sum(work))
    assert totals[1] < 5 * totals[0]
    context, _ = list(replies(found[-1:]))[-1]
    assert context == tokenizer.encode(encoder.render(chat[:-2], TOOLS * agent))


def test_a_template_that_numbers_its_turns_gets_every_prefix_rendered():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_start|>{{", "<|im_start|>{{ loop.index }}{{")
    chat, template = CHATS["one turn"] * 40, ChatFormat(tokenizer).template
    for place, prompt in prompts.prompts_before_replies(chat, template.render):
        assert prompt == tokenizer.apply_chat_template(chat[:place], add_generation_prompt=True, tokenize=False)
