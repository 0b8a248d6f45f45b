"""The real chat templates that TRL ships, each with a tokenizer that has its markup as tokens."""

import importlib.util
import re
from pathlib import Path

from tests.tiny import real_template, tiny_tokenizer

NAMES = sorted(
    file.stem for file in (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates").glob("*.jinja")
)
_TOKEN = re.compile(
    r"<\|[\w/\"]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|</?(?:think|tool_call|assistant|s|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"
)
_BUILT_BY_THE_TEMPLATE = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]


def tokenizer_for(name):
    """Its EOS is a token that no template names, so that a reply's end has to come from the template."""
    tokenizer, template = tiny_tokenizer(), real_template(name)
    tokenizer.add_special_tokens({"bos_token": "<BOS>", "eos_token": "<EOS>"})
    tokenizer.add_tokens(sorted({*_TOKEN.findall(template), *_BUILT_BY_THE_TEMPLATE}), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer
