"""Where prompts come from, and how a row is read."""

from typing import Any

from pydantic import PositiveInt

from relax.config.section import Location, Section


class DataSettings(Section):
    """Data"""

    prompt_data: Location = ""
    """The training prompts: a JSONL, JSON, Parquet, CSV or TSV file, or a Hugging Face data set (NAME[:SPLIT])."""
    input_key: str = "prompt"
    """The column of the prompt, which is text or a list of chat messages. A dot reaches into an object."""
    label_key: str | None = None
    """The column of the label. Default: label, else reward_model.ground_truth."""
    metadata_key: str | None = None
    """The column that rewards receive as sample.metadata. Default: metadata, else extra_info."""
    apply_chat_template: bool = False
    """Send a text prompt as a user's message. Chat messages always go through the model's template."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as {"enable_thinking": false}."""
    system_prompt: str | None = None
    """A system message for the prompts that have none. It implies --apply-chat-template."""
    rollout_shuffle: bool = False
    """Take the prompts in a new seeded order each epoch, instead of the file's."""
    rollout_max_prompt_len: PositiveInt | None = None
    """Most tokens in a prompt. Default: what the model's context leaves beside a full response."""
