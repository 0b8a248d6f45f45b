import json

import pytest
from tokenizers import processors

from relax.config.data import DataSettings
from relax.data import prompts as prompts_module
from relax.data.prompts import PromptSet
from relax.data.stream import PromptStream
from relax.errors import UsageError
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]
RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def open_set(tmp_path, tokenizer):
    def open_set(prompts, max_tokens=200, **flags):
        path = tmp_path / "data.jsonl"
        path.write_text("".join(json.dumps({"prompt": prompt, "label": i}) + "\n" for i, prompt in enumerate(prompts)))
        return PromptSet(str(path), DataSettings(**{"apply_chat_template": False} | flags), tokenizer, max_tokens)

    return open_set


@pytest.mark.parametrize(
    ("prompt", "flags", "seen"),
    [
        ("Hi", {}, "Hi"),
        ("Hi", {"apply_chat_template": None}, RENDERED),
        (RENDERED + "<think>\n", {"apply_chat_template": None}, RENDERED + "<think>\n"),
        (RENDERED + "Well,", {"apply_chat_template": None}, RENDERED + "Well,"),
        ("Hi", {"apply_chat_template": True}, RENDERED),
        (CHAT, {}, RENDERED),
        (RENDERED, {"apply_chat_template": True}, RENDERED),
        ("Hi", {"system_prompt": "Be brief."}, "<|im_start|>system\nBe brief.<|im_end|>\n" + RENDERED),
        (
            [{"role": "system", "content": "Own"}, *CHAT],
            {"system_prompt": "Be brief."},
            "<|im_start|>system\nOwn<|im_end|>\n" + RENDERED,
        ),
        ([*CHAT, {"role": "assistant", "content": "Well,"}], {}, RENDERED + "Well,"),
    ],
)
def test_what_the_model_sees(open_set, tokenizer, prompt, flags, seen):
    first = open_set([prompt], **flags).first()
    assert tokenizer.decode(first.tokens) == seen
    assert first.prompt == prompt


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("prompt", ["Hi", "<s>Hi", CHAT, "<s>" + RENDERED])
def test_there_is_one_bos_and_no_closing_eos(open_set, tokenizer, prompt, wrap):
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <|im_end|>", special_tokens=[("<s>", bos), ("<|im_end|>", eos)]
    )
    tokenizer.chat_template = "{{ bos_token }}" + CHAT_TEMPLATE
    assert tokenizer.encode("a")[::2] == [bos, eos]
    tokens = open_set([prompt], apply_chat_template=wrap).first().tokens
    assert (tokens[0], tokens.count(bos)) == (bos, 1)
    assert tokens[-1] != eos


def test_template_variables(open_set, tokenizer):
    tokenizer.chat_template += "{{ opening }}"
    prompts = open_set([CHAT], apply_chat_template_kwargs={"opening": "<think>"})
    assert tokenizer.decode(prompts.first().tokens) == RENDERED + "<think>"


def test_summary_points_out_text_that_skips_the_template(open_set):
    assert "--apply-chat-template" in open_set(["Hi"]).summary()
    assert "--apply-chat-template" not in open_set([RENDERED, CHAT]).summary()


def test_a_template_that_is_missing_refuses_or_drops_a_message_is_caught_on_opening(open_set, tokenizer, monkeypatch):
    monkeypatch.setattr(prompts_module, "MEASURED_ROWS", 1)
    rows = [CHAT] * 50 + [[{"role": "human", "content": "Hello"}]]
    tokenizer.chat_template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}>"
    with pytest.raises(UsageError, match="line 51: the model's chat template leaves out the role 'human'"):
        open_set(rows)
    tokenizer.chat_template = "{{ 'ok' if messages[0].role == 'user' else raise_exception('Users first') }}"
    with pytest.raises(UsageError, match="line 51: the model's chat template refuses the prompt: Users first"):
        open_set(rows)
    tokenizer.chat_template = None
    with pytest.raises(UsageError, match="line 1: the prompt needs a chat template"):
        open_set(rows)


def test_over_long_prompts_are_counted_and_reported(open_set, caplog):
    prompts = open_set(["x" * 11, "x" * 3, "x" * 10, "x" * 40], max_tokens=10)
    assert (len(prompts), prompts.longest, prompts.first().row) == (4, 10, 1)
    assert prompts.summary().startswith("4 rows; prompts have 3 to 40 tokens (median 10). 2 over-long")
    assert "line 1" in prompts.summary()
    assert [(prompt.row, prompt.label) for prompt in prompts] == [(1, "1"), (2, "2")]
    assert "skipped 2 of 4 prompts" in caplog.text
    with pytest.raises(UsageError, match="all 2 prompts are over the limit of 10 tokens; the shortest has 11"):
        open_set(["x" * 11, "x" * 40], max_tokens=10)


def test_a_huge_prompt_is_over_long_without_being_tokenized_whole(open_set):
    prompts = open_set(["x" * 5_000_000, "x"], max_tokens=10)
    assert "1 to 262,144 tokens" in prompts.summary()


def test_a_large_file_is_measured_from_a_stated_sample(open_set, monkeypatch):
    monkeypatch.setattr(prompts_module, "MEASURED_ROWS", 200)
    summary = open_set(["x"] * 1500 + ["x" * 20] * 500, max_tokens=10).summary()
    assert summary.startswith("2,000 rows; in a random sample of 200,")
    assert 350 < int(summary.split("About ")[1].split()[0]) < 650
    monkeypatch.setattr(prompts_module, "MEASURED_ROWS", 2)
    assert open_set(["x" * 20] * 99 + ["x"], max_tokens=10).first().row == 99


MIXED = ["a", "x" * 20, "b", "c", "d", "e", "f", "x" * 20]
USABLE = [0, 2, 3, 4, 5, 6]


def rows(stream, count):
    return [prompt.row for prompt in stream.take(count)]


def test_a_stream_in_file_order_wraps_around_and_counts_what_it_skips(open_set, caplog):
    stream = PromptStream(open_set(MIXED, 10), seed=1, shuffle=False)
    assert rows(stream, 14) == USABLE * 2 + USABLE[:2]
    assert (stream.epoch, stream.skipped) == (2, 5)
    assert "line 2: skipped" in caplog.text
    assert caplog.text.count("skipped 2 of 8 prompts") == 1


def test_a_shuffled_stream_has_each_prompt_once_an_epoch_in_an_order_set_by_the_seed(open_set):
    prompts = open_set(MIXED, 10)
    taken = rows(PromptStream(prompts, 2**70, True), 18)
    epochs = [taken[:6], taken[6:12], taken[12:]]
    assert all(sorted(epoch) == USABLE for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert taken == rows(PromptStream(prompts, 2**70, True), 18) != rows(PromptStream(prompts, 2, True), 18)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("data", [MIXED, MIXED[:-1], ["a"]])
def test_resuming_at_every_position_continues_the_unbroken_order(open_set, data, shuffle):
    unbroken = PromptStream(open_set(data, 10), 5, shuffle)
    expected = rows(unbroken, 20)
    for position in range(21):
        before, after = (PromptStream(open_set(data, 10), 5, shuffle) for _ in range(2))
        taken = rows(before, position)
        after.restore(json.loads(json.dumps(before.state())))
        assert taken + rows(after, 20 - position) == expected
        assert after.state() == unbroken.state()


def test_a_cursor_for_other_rows_or_another_order_is_refused(open_set):
    state = PromptStream(open_set(MIXED), 5, True).state()
    with pytest.raises(UsageError, match="--prompt-data"):
        PromptStream(open_set(MIXED[::-1]), 5, True).restore(state)
    for seed, shuffle in [(6, True), (5, False)]:
        with pytest.raises(UsageError, match="--seed or --rollout-shuffle"):
            PromptStream(open_set(MIXED), seed, shuffle).restore(state)
    with pytest.raises(UsageError, match="version 2"):
        PromptStream(open_set(MIXED), 5, True).restore(state | {"version": 2})
