"""Prompts that transformers has rendered, with every template that TRL ships, are read back as their messages."""

import pytest
from jinja2 import TemplateError

from relax.chat.format import ChatFormat
from relax.chat.parsing import PromptParser
from relax.chat.template import TOOL
from tests.chat.test_templates import said
from tests.templates import NAMES, tokenizer_for

QUESTION = said("user", "First line.\n\nThink in <think> tags.")
CHATS = [
    [QUESTION],
    [said("system", "Be brief."), QUESTION],
    [said("user", "One?"), said("assistant", "1"), said("user", "Two?"), said("assistant", "2"), QUESTION],
]


def rendered(tokenizer, chat, **options):
    if QUESTION["content"] not in tokenizer.apply_chat_template([QUESTION], tokenize=False):
        chat = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_rendered_prompt_gives_messages_that_render_to_it(name):
    form = ChatFormat(tokenizer := tokenizer_for(name))
    parser = PromptParser(form.template)
    for chat in CHATS:
        try:
            text = rendered(tokenizer, chat)
        except TemplateError:
            assert chat is CHATS[1]
            continue
        found = parser.messages(text)
        assert found and rendered(tokenizer, found) == text
        # Some templates write a system message as a part of the user's, or leave it out.
        assert found == chat or (chat is CHATS[1] and found[-1]["content"].endswith(QUESTION["content"]))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss"])
def test_the_tools_that_a_prompt_lists_are_no_part_of_its_messages(name):
    parser = PromptParser(ChatFormat(tokenizer := tokenizer_for(name)).template)
    for chat in CHATS:
        assert parser.messages(rendered(tokenizer, chat, tools=[TOOL]), [TOOL]) == chat


def test_what_is_not_plain_turns_and_the_generation_prompt_is_not_guessed_at():
    parser = PromptParser(ChatFormat(tokenizer := tokenizer_for("qwen3")).template)
    assert parser.messages(rendered(tokenizer, [QUESTION]) + "Well,") is None
    assert parser.messages(rendered(tokenizer, [QUESTION], enable_thinking=False)) is None
    assert parser.messages(rendered(tokenizer, [QUESTION, QUESTION])) is None
