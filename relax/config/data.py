"""Where prompts come from, and how a row is read."""

import io
from collections.abc import Sequence
from typing import Any

from pydantic import PositiveInt, field_validator

from relax.config.section import Paths, Section

DATA_SETTINGS = ("prompt_data", "sft_data", "eval_prompt_data")


def paths_of(source: str | Sequence[str] | None) -> list[str]:
    return [source] if isinstance(source, str) and source else list(source or ())


class DataSettings(Section):
    """Data"""

    prompt_data: Paths = ""
    """The training rows: JSONL, JSON, Parquet, CSV or TSV files, folders, globs, or data sets (NAME[:SPLIT])."""
    data_encoding: str | None = None
    """The encoding of the data's text files, such as cp1250 or utf-16. Default: UTF-8."""
    input_key: str = "prompt"
    """The column of the prompt, which is text or a list of chat messages. A dot reaches into an object."""
    label_key: str | None = None
    """The column of the label. Default: label, else reward_model.ground_truth."""
    metadata_key: str | None = None
    """The column that rewards receive as sample.metadata. Default: metadata, else extra_info."""
    tool_key: str | None = None
    """The column of tool definitions in JSON Schema, which the chat template shows to the model. Default: tools."""
    multimodal_keys: dict[str, str] = {}
    """The column of a row's images, as {"image": "images"}. Each is a path, bytes or base64, for one <image>."""
    apply_chat_template: bool | None = None
    """Send a text prompt as a user's message. Default: if the model has a chat template. Messages always use it."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as {"enable_thinking": false}."""
    system_prompt: str | None = None
    """A system message for the prompts that have none. It implies --apply-chat-template."""
    rollout_shuffle: bool = False
    """Take the prompts in a new seeded order each epoch, instead of the file's."""
    rollout_max_prompt_len: PositiveInt | None = None
    """Most tokens in a prompt. Default: what the model's context leaves beside a full response."""
    image_processor_kwargs: dict[str, Any] = {}
    """Options of the model's image processor, such as {"do_image_splitting": false}."""
    freeze_vision_tower: bool = False
    """Train only the language model and the projection into it."""

    @field_validator("data_encoding")
    @classmethod
    def _encoding_exists(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except (LookupError, ValueError):
            raise ValueError(f"--data-encoding: there is no encoding {name!r}. Examples: cp1250, utf-16.") from None
        return name

    @field_validator("multimodal_keys")
    @classmethod
    def _only_images(cls, keys: dict[str, str]) -> dict[str, str]:
        if other := sorted(keys.keys() - {"image"}):
            raise ValueError(f'--multimodal-keys names {other[0]}, but only "image" is supported: no audio or video.')
        return keys
