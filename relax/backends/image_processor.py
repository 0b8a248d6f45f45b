"""Turns image files into what a vision-language model reads: pixels, and the tokens that stand for them."""

from collections.abc import Sequence
from typing import Any

from relax.backends import models
from relax.config.settings import Settings
from relax.data.images import open_image
from relax.errors import UsageError

MAX_CACHED_SIZES = 4096


class ImageProcessor:
    def __init__(self, settings: Settings, config: Any) -> None:
        self.token: int = config.image_token_id
        self._config, self._tiled = config, config.model_type == "idefics3"
        self._by_size: dict[tuple[int, int], list[int]] = {}
        # Qwen's full processor needs torchvision for videos, so only its image processor is loaded.
        self._processor = models.load_processor(settings.hf_checkpoint, images_only=not self._tiled)
        self._images = self._processor.image_processor if self._tiled else self._processor
        for name in settings.image_processor_kwargs:
            if not hasattr(self._images, name):
                known = ", ".join(key for key in self._images.to_dict() if not key.endswith("_type"))
                raise UsageError(f"--image-processor-kwargs: the model's processor has no {name!r}. It has: {known}.")
        self._images = type(self._images).from_dict(self._images.to_dict() | settings.image_processor_kwargs)
        if self._tiled:
            side = self._images.max_image_size["longest_edge"] // config.vision_config.patch_size
            self._processor.image_processor = self._images
            self._processor.image_seq_len = (side // config.scale_factor) ** 2

    def expand(self, image: bytes) -> list[int]:
        """The tokens that replace an image's placeholder. They depend only on the image's size."""
        opened = open_image(image)
        if opened.size not in self._by_size:
            if len(self._by_size) >= MAX_CACHED_SIZES:
                self._by_size.clear()
            self._by_size[opened.size] = self._tokens(opened)
        return self._by_size[opened.size]

    def _tokens(self, image: Any) -> list[int]:
        if self._tiled:
            text = self._processor.image_token
            return list(self._processor(text=[text], images=[[image]], add_special_tokens=False)["input_ids"][0])
        grid = self._images(images=[image], return_tensors="np")["image_grid_thw"][0]
        return [self.token] * (int(grid.prod()) // self._config.vision_config.spatial_merge_size**2)

    def pixels(self, images: Sequence[bytes]) -> dict[str, Any]:
        """The arguments of the model's `get_image_features`."""
        opened = [open_image(image) for image in images]
        return dict(self._images(images=[opened] if self._tiled else opened, return_tensors="pt"))
