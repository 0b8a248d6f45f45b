"""A model as its family declares it: a list of layers, each made of two blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from relax.backends.megatron.blocks import Attention, DeltaNet, Experts, LatentAttention, Mlp

Block = TypeVar("Block")


class Layer(NamedTuple):
    mixer: Attention | LatentAttention | DeltaNet
    mlp: Mlp | Experts


@dataclass(frozen=True)
class Architecture:
    hidden: int
    vocabulary: int
    norm_epsilon: float
    layers: tuple[Layer, ...]
    zero_centred_norms: bool = False
    """A norm multiplies by 1 plus its weight."""
    tied: bool = False

    @classmethod
    def of(cls, config: Any, layers: list[Layer], *, zero_centred_norms: bool = False) -> Architecture:
        return cls(config.hidden_size, config.vocab_size, config.rms_norm_eps, tuple(layers), zero_centred_norms)

    @cached_property
    def kinds(self) -> list[Layer]:
        """The distinct layers, in the order in which they first appear."""
        return list(dict.fromkeys(self.layers))

    def first(self, kind: type[Block]) -> Block | None:
        """The first block of a kind. In one model, those of a kind differ only in their windows."""
        return next((block for layer in self.kinds for block in layer if isinstance(block, kind)), None)

    @property
    def experts(self) -> Experts | None:
        return self.first(Experts)

    @property
    def has_experts(self) -> list[bool]:
        return [isinstance(layer.mlp, Experts) for layer in self.layers]

    @property
    def window(self) -> int | None:
        """The sliding window of the layers that have one."""
        return next(filter(None, (getattr(layer.mixer, "window", None) for layer in self.layers)), None)

    def layer_parameters(self, layer: Layer) -> int:
        return layer.mixer.parameters(self.hidden) + layer.mlp.parameters(self.hidden) + 2 * self.hidden

    def routed_parameters(self, layer: Layer) -> int:
        """Of the layer's routed experts."""
        return layer.mlp.count * layer.mlp.expert_parameters(self.hidden) if isinstance(layer.mlp, Experts) else 0

    def unsplit_parameters(self, layer: Layer) -> int:
        """Those that every tensor-parallel rank holds whole: the norms, the router, and the projections to latents."""
        mixer, mlp = layer
        latents = (mixer.query_rank or 0) + mixer.cached_values if isinstance(mixer, LatentAttention) else 0
        return self.hidden * (2 + latents + (mlp.count if isinstance(mlp, Experts) else 0))

    @property
    def parameters(self) -> int:
        outside = self.hidden * (1 + self.vocabulary * (1 if self.tied else 2))
        return outside + sum(map(self.layer_parameters, self.layers))

    @property
    def active_in_layers(self) -> int:
        """The parameters of the layers that one token is multiplied by."""
        experts = self.experts
        idle = (experts.count - experts.top_k) * experts.expert_parameters(self.hidden) if experts else 0
        norms = 2 * self.hidden * len(self.layers)
        return sum(map(self.layer_parameters, self.layers)) - idle * sum(self.has_experts) - norms


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    describe: Callable[[Any], Architecture]
    """Takes the config of the language model."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the config that change the arithmetic, each with the only value that the blocks implement."""
    sglang_ties: bool = True
    """Whether SGLang's model follows `tie_word_embeddings`."""
    sglang_slides: bool = False
    """Whether it follows `sliding_window`."""
    sglang_dp_attention: bool = True
    """Whether its layers can run under data-parallel attention."""


def rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}


def windows(config: Any) -> list[int | None]:
    """The sliding window of each layer."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]
