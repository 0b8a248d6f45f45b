"""Which images, video and audio a row has, and how much of a clip the model is shown."""

from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from relax.config.section import Section
from relax.media import KINDS


class MediaSettings(Section):
    """Images, video and audio"""

    multimodal_keys: dict[str, str] = {}
    """The columns of a row's media, as {"image": "images", "video": "videos", "audio": "audios"}."""
    image_processor_kwargs: dict[str, Any] = {}
    """Options of the model's image processor, such as {"do_image_splitting": false}."""
    video_fps: PositiveFloat = 2.0
    """Frames taken from each second of a video."""
    video_fps_max_frames: int = Field(default=32, ge=2)
    """Most frames taken from a video. Those of a longer one are spread over all of it."""
    video_max_token_num: PositiveInt = 256
    """Most tokens for a frame, each of 32 x 32 pixels. A larger frame is scaled down."""
    video_min_token_num: PositiveInt = 1
    """Fewest tokens for a frame. A smaller frame is scaled up, as far as --video-max-token-num allows."""
    use_audio_in_video: bool = False
    """Give the model a video's own sound, in time with its frames."""
    audio_sample_rate: int | None = Field(default=None, ge=1000)
    """Limit sound to what this rate holds, such as 8000 for a telephone's. Default: the model's own rate."""
    max_clip_seconds: PositiveFloat = 600
    """A longer video or audio file is refused."""
    freeze_vision_tower: bool = False
    """Do not train the vision tower. Its projection into the language model is still trained."""
    freeze_audio_tower: bool = False
    """The same for the audio tower."""

    def freezes(self, tower: str | None) -> bool:
        return {"vision": self.freeze_vision_tower, "audio": self.freeze_audio_tower, None: False}[tower]

    @field_validator("multimodal_keys")
    @classmethod
    def _known_kinds(cls, keys: dict[str, str]) -> dict[str, str]:
        if other := sorted(keys.keys() - set(KINDS)):
            raise ValueError(f"--multimodal-keys names {other[0]!r}, which is not one of {', '.join(KINDS)}.")
        return keys

    @model_validator(mode="after")
    def _sound_has_a_video(self) -> Self:
        if self.use_audio_in_video and "video" not in self.multimodal_keys:
            raise ValueError('--use-audio-in-video needs videos: add "video" to --multimodal-keys.')
        return self
