"""Where prompts come from, and how a row is read."""

from pydantic import PositiveInt

from relax.config.section import Location, Section


class DataSettings(Section):
    """Data"""

    prompt_data: Location = ""
    """The training prompts."""
    rollout_max_prompt_len: PositiveInt | None = None
    """Most tokens in a prompt. Default: what the model's context leaves beside a full response."""
