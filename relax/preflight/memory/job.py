"""A job as the memory estimates see it."""

import contextlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from relax.backends import models, sizes
from relax.backends.megatron.architecture import Layer
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.preflight.script import shipped_shapes
from relax.training.layout import Layout, on_nodes, plan_layout

GIB = 2**30
# A card's "GB" are GiB, of which the driver keeps about 1%: torch finds 79.2 GiB on one of 80 GB.
USABLE_BYTES_PER_GB = 0.99 * GIB

Parts = dict[str, float]
"""Bytes, by what they hold."""


class Shape:
    """What the estimates need of a model's config. A search asks for it thousands of times."""

    def __init__(self, config: Any) -> None:
        self.config, self.architecture = config, sizes.architecture(config)
        self.kinds = self.architecture.kinds
        self.layers = [self.kinds.index(layer) for layer in self.architecture.layers]
        """The place of each layer among `kinds`."""
        self.hidden, self.embedding = self.architecture.hidden, sizes.head_size(config)
        self.towers = sizes.tower_parameters(config)
        self.parameters = sizes.parameters_with_towers(config)

    @cached_property
    def counts(self) -> list[tuple[Layer, int]]:
        """Each kind of layer, and how many the model has."""
        return [(self.kinds[kind], count) for kind, count in Counter(self.layers).items()]


def _other_shape(name: str, trust_remote_code: bool) -> Shape | None:
    for source in filter(None, (name, shipped_shapes().get(Path(name).name.lower()))):
        with contextlib.suppress(UsageError, AttributeError):  # A reward model may have any architecture.
            return Shape(models.load_config(str(source), trust_remote_code))
    return None


@dataclass(frozen=True)
class Job:
    settings: Settings
    layout: Layout
    shape: Shape
    others: dict[str, Shape | None]
    """The run's other models, by the setting that names each. None if its config is not at hand."""
    prompt: int
    response: int
    """With `prompt`, the most tokens in a sequence."""
    counted: bool = False
    """Whether activations are counted by running the layers, which takes seconds, or reckoned from their widths."""

    @classmethod
    def of(cls, settings: Settings, config: Any, layout: Layout, prompt_tokens: int) -> "Job":
        variants = settings.by_source().values()
        episodes = [(each.max_episode_tokens or 0) - prompt_tokens for each in variants if each.drivers]
        response = max([settings.longest_response, *episodes]) * settings.algorithm_spec.use_rollout
        return cls(settings, layout, Shape(config), {}, prompt_tokens, response)

    def with_other_models(self) -> "Job":
        """Until then, a reference and a critic are taken to be of the policy's size."""
        names = {key: name for key, name in self.settings.models.items() if key != "hf_checkpoint"}
        trust = self.settings.trust_remote_code
        return replace(self, others={key: _other_shape(name, trust) for key, name in names.items()})

    def changed(self, changes: dict[str, Any]) -> "Job":
        """The changes are not validated, but raise UsageError if the roles cannot be placed with them."""
        settings = self.settings.model_copy(update=changes)
        layout = on_nodes(settings, plan_layout(settings, self.layout.gpus), self.layout.gpus_per_node)
        return replace(self, settings=settings, layout=layout)

    @property
    def longest(self) -> int:
        return self.prompt + self.response

    @property
    def width(self) -> int:
        """The bytes of one of the trainer's values."""
        return sizes.value_bytes(self.settings, self.layout.trainer_on_gpu)

    def relative_size(self, *names: str) -> float:
        """Of the first of these other models that the job has, to the policy."""
        shape = next((self.others[name] for name in names if name in self.others), None)
        return shape.parameters / self.shape.parameters if shape else 1.0
