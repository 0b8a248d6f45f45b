"""Encodes images for a vision-language model, once for all the rows that share them."""

from typing import Any

import torch

from relax.backends.image_processor import ImageProcessor
from relax.config.settings import Settings


def vision_tower(model: Any) -> list[torch.nn.Parameter]:
    """The vision tower's parameters, without the projection into the language model, which Qwen keeps inside it."""
    tower = getattr(model.base_model, "vision_model", None) or model.base_model.visual
    return [parameter for name, parameter in tower.named_parameters() if "merger" not in name]


def unused_without_images(model: Any) -> set[str]:
    """The names of the parameters that text does not reach: the tower's, and the projection's."""
    text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return {name for name, parameter in model.named_parameters() if parameter not in text}


class Vision:
    def __init__(self, model: Any, settings: Settings) -> None:
        self._body, self._image_processor = model.base_model, ImageProcessor(settings, model.config)

    def inputs(self, ids: torch.Tensor, images: tuple[bytes, ...]) -> dict[str, Any]:
        """The model's extra arguments, for rows that each start at position 0 and contain all of these images."""
        self.offsets = None
        if not images:
            return {}
        pixels = {name: values.to(ids.device) for name, values in self._image_processor.pixels(images).items()}
        features, rows = self._body.get_image_features(**pixels, return_dict=True), len(ids)
        features.pooler_output = list(features.pooler_output) * rows
        if getattr(features, "deepstack_features", None):
            features.deepstack_features = [list(level) * rows for level in features.deepstack_features]
        inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": features}}
        if "image_grid_thw" in pixels:
            inputs["image_grid_thw"] = pixels["image_grid_thw"].repeat(rows, 1)
            inputs["mm_token_type_ids"] = (ids == self._image_processor.token).int()
        return inputs

    @property
    def offsets(self) -> torch.Tensor | None:
        """How far positions lag behind token indices after the images. Qwen stores this on the model between calls."""
        return getattr(self._body, "rope_deltas", None)

    @offsets.setter
    def offsets(self, offsets: torch.Tensor | None) -> None:
        self._body.rope_deltas = offsets
