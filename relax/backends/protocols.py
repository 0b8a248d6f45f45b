"""What the runtime needs of a trainer and of an engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from relax.media import NO_MEDIA, Media
from relax.sample import Batch, Floats, Ints

if TYPE_CHECKING:
    import torch

    from relax.algorithms.interface import Loss
    from relax.backends.sync import WeightBucket


BeforeStep: TypeAlias = Callable[[float], None]
"""Gets the gradient's norm on every rank, before the optimizer changes the weights. It may call `save_weights`."""


@dataclass(frozen=True)
class Rank:
    """One trainer process's place among its peers."""

    rank: int = 0
    world_size: int = 1
    master_address: str = "127.0.0.1"
    master_port: int = 0
    device: str = "cpu"


@dataclass(frozen=True)
class Update:
    """The result of one optimizer step. The lists have one entry per trajectory, computed before the step."""

    loss: float
    grad_norm: float
    """Before clipping. If it is not finite, the weights and the optimizer were left untouched."""
    log_probs: list[Floats]
    entropy: list[Floats]
    weight_update_ratio: float
    """Norm of the change in the weights over their norm, which may be estimated from a fixed sample of them."""


class Trainer(Protocol):
    """Owns the policy and its optimizer. Built as `cls(settings, rank)`, with the weights of `--hf-checkpoint`.

    Every rank makes the same calls with the same full batch, and every rank gets the full result. Log-probs are taken
    at `--rollout-temperature`, over the whole vocabulary. If the algorithm trains a score head, scores replace the
    log-probs throughout, and the entropy is 0.
    """

    def log_probs(self, batch: Batch, *, reference: bool = False) -> list[Floats]:
        """The log-probs of each trajectory's targets, under the policy or under the frozen reference."""
        ...

    def update(self, batch: Batch, loss: Loss, lr: float, before_step: BeforeStep | None = None) -> Update:
        """Takes one optimizer step on the batch."""
        ...

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Unsharded tensors in the compute dtype, named and shaped as in the transformers model's parameters.

        Stored buffers follow, in their own dtype. Tied weights come once. Under LoRA, a torch engine gets only
        `LAYER.lora_A` and `LAYER.lora_B`. For SGLang, a stack of experts may come as its matrices, named as in a
        checkpoint. This is collective: every rank must exhaust the iterator.
        """
        ...

    def save_weights(self, folder: Path) -> None:
        """Collective. Writes a Hugging Face folder in the compute dtype, or under LoRA, the adapter."""
        ...

    def weight_bytes(self) -> int:
        """About how much `save_weights` writes."""
        ...

    def save(self, folder: Path) -> None:
        """Writes Hugging Face weights and their config to `folder/model`, and all else that `load` needs beside it."""
        ...

    def load(self, folder: Path) -> None:
        """Restores the weights and the optimizer. The reference stays what it was."""
        ...

    def offload(self) -> None:
        """Frees the GPU for a colocated engine, until `onload`. `named_weights` works meanwhile."""
        ...

    def onload(self) -> None: ...


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = -1
    stop_token_ids: tuple[int, ...] = ()
    """The only tokens that end a response: an engine adds none of its own."""
    watched_token_ids: tuple[int, ...] = ()
    """Tokens whose log-probs at the response's first position are returned, whichever token is sampled."""
    cache_salt: str = ""
    """The torch engine reuses cached keys only among requests with the same salt."""


@dataclass(frozen=True)
class Request:
    """One prompt, to be continued once for each seed."""

    tokens: list[int]
    seeds: list[int]
    sampling: Sampling
    media: Media = NO_MEDIA


@dataclass(frozen=True)
class Completion:
    tokens: Ints
    """The response alone, with its stop token."""
    log_probs: Floats
    """After temperature (1 when greedy), and not renormalised for top-p or top-k."""
    weight_version: int
    finish: Literal["stop", "length", "abort"]
    routed_experts: Ints | None = None
    text: str = ""
    """Decoded by the engine's actor, which spreads that work over the cluster. An engine leaves it empty."""
    seconds: float = 0.0
    """How long the engine took over the call that this came from. The actor fills this in too."""
    watched: tuple[float, ...] = ()


class Engine(Protocol):
    """Samples responses. Built as `cls(settings, num_gpus)` on the GPUs that it can see (0 for the CPU).

    It starts with the weights of `--hf-checkpoint`, as version 0. All methods are called on one event loop.
    """

    async def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """One completion for each seed of each request. Calls may overlap, and are then batched together."""
        ...

    async def abort(self) -> None:
        """Makes every open `generate` return what it has so far."""
        ...

    async def health(self) -> int:
        """Returns the weight version, or raises if the engine cannot serve."""
        ...

    async def begin_update(self) -> None:
        """Lets running requests finish, and holds new ones until `finish_update`. May be called twice."""
        ...

    async def load_weights(self, bucket: WeightBucket) -> None: ...

    async def finish_update(self, version: int) -> None:
        """Drops whatever was computed with the old weights, and serves again. Raises IncompleteWeights."""
        ...

    def peak_memory_gb(self) -> float | None:
        """The peak memory of the processes that run the model, if it can be known."""
        ...

    async def offload(self, keep_weights: bool = False) -> None:
        """Frees the GPU for a colocated trainer. The weights may be lost: an update always follows `onload`.

        `keep_weights`: they fit beside the trainer, so it is enough to free the cache.
        """
        ...

    async def onload(self) -> None: ...

    async def close(self) -> None: ...
