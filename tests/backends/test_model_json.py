"""The JSON files of a model's folder, as an editor or a broken download leaves them."""

import json
import shutil

import pytest

from relax.backends.models import load_tokenizer, model_folder, stop_token_ids
from relax.errors import UsageError


def read(folder):
    model_folder(str(folder))
    return stop_token_ids(str(folder), load_tokenizer(str(folder)))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "generation_config.json", "chat_template.json"])
@pytest.mark.parametrize("text", ["", '{"a": 1,}', "[]"])
def test_a_damaged_file_is_named(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(UsageError, match=name):
        read(folder)


@pytest.mark.parametrize("index", [{}, {"weight_map": ["a"]}, {"weight_map": {"a": None}}])
def test_an_index_must_give_each_tensor_a_file(folder, index):
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UsageError, match=r"index\.json has no weight_map"):
        read(folder)


def test_a_template_file_must_hold_a_template(folder):
    (folder / "chat_template.json").write_text("{}")
    with pytest.raises(UsageError, match=r"chat_template\.json has no chat_template"):
        read(folder)


def test_a_byte_order_mark_changes_nothing(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [256]}', encoding="utf-8-sig")
    assert read(folder) == {256, 257}
