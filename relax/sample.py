"""The vocabulary of a run: what each part passes to the next.

A `Prompt` comes from the data file. It is rolled out into a `Group` of `Sample`s, which rewards score.
The algorithm turns the samples into a `Batch` of `Trajectory`s, which is all that a trainer sees.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relax.media import NO_MEDIA, Audio, Media, Video

if TYPE_CHECKING:
    from relax.checkpoint.bad_steps import BadStep

__all__ = ["Batch", "Sample", "SampleStatus", "Trajectory"]

Messages: TypeAlias = list[dict[str, Any]]
Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Prompt:
    """One row of a data file, ready for an engine."""

    row: int
    """Position among the file's rows, from 0."""
    prompt: str | Messages
    label: Any
    tokens: list[int]
    metadata: dict[str, Any] = field(default_factory=dict)
    media: Media = NO_MEDIA
    """`tokens` holds as many placeholders for each item as the model makes features of it."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    examples: tuple[Trajectory, ...] = ()
    """What a row that needs no rollout is trained as: a demonstration, a scored response, or a pair's two sides.
    Each may take several sequences, which share their `sample`."""
    system: str | None = None
    """The row's system message, if its prompt is text."""
    has_extra_info: bool = False
    """Its metadata is verl's `extra_info`, which the user did not ask for by name."""
    source: str = ""
    """The name of its source or held-out set. For plain paths, its `data_source` or its file's stem."""
    columns: dict[str, Any] = field(default_factory=dict)


class SampleStatus(enum.Enum):
    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    ABORTED = "aborted"
    FAILED = "failed"


@dataclass
class Sample:
    """One response to one prompt.

    Inside a run the per-token fields are arrays, since a step can hold tens of millions of tokens.
    Users' functions receive `with_lists()`.
    """

    Status: ClassVar[type[SampleStatus]] = SampleStatus

    index: int = 0
    group_index: int = 0
    prompt: str | Messages = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    tokens: list[int] | Ints = field(default_factory=list)
    """Prompt and response, as the engine saw and sampled them."""
    response: str = ""
    response_length: int = 0
    reward: float | None = None
    """None until scored, and after an external fault, such as a judge that is down."""
    reward_components: dict[str, float] = field(default_factory=dict)
    loss_mask: list[int] | Ints | None = None
    """One entry a response token; None trains on all of them."""
    rollout_log_probs: list[float] | Floats = field(default_factory=list)
    weight_versions: list[int] | Ints = field(default_factory=list)
    """For each response token, the version of the weights that sampled it."""
    routed_experts: Ints | None = None
    """The engine's choice of experts, [len(tokens) - 1, layers, top k], under routing replay."""
    engine_seconds: float = 0.0
    """How long engines worked on the calls that produced it."""
    remove_sample: bool = False
    """Leaves the sample out of training."""
    status: SampleStatus = SampleStatus.PENDING
    multimodal_inputs: dict[str, Any] | None = None
    """What the model was shown: `images`, as the bytes of their files, and `videos` and `audios`, decoded."""
    messages: Messages = field(default_factory=list)
    """The whole conversation of an episode of several turns. `response` is then the final answer."""
    environment_reward: float | None = None
    """What the environment, the agent or the generate function gave."""
    continuations: list[Sample] = field(default_factory=list)
    """The episode's further token sequences, each begun when its history was rewritten. They share its reward."""
    failure: tuple[str, str] = ("", "")
    """Why its episode or its reward failed, and the traceback."""
    answer: str | None = None
    """The response without the model's reasoning: empty if that never ends. None if no model wrote the response."""
    penalized: bool = False
    """The response broke or stalled its reward or its episode, so it gets the lowest reward."""
    source: str = ""
    """The name of its source of prompts, or of its held-out set."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's columns as they were stored, without `prompt` and the media. Kept only for the user's own code."""

    def with_lists(self) -> Sample:
        """A copy whose per-token fields are plain lists."""
        mask = [1] * self.response_length if self.loss_mask is None else self.loss_mask
        return replace(
            self,
            tokens=np.asarray(self.tokens).tolist(),
            loss_mask=np.asarray(mask).tolist(),
            rollout_log_probs=np.asarray(self.rollout_log_probs).tolist(),
            weight_versions=np.asarray(self.weight_versions).tolist(),
        )


Group: TypeAlias = list[Sample]
"""The samples of one prompt."""


@dataclass
class Trajectory:
    """One token sequence to train on. There are no masks: a token that carries no loss is not a target."""

    tokens: Ints
    targets: Ints
    """Ascending positions, all above 0, of the tokens that carry a loss. Each is predicted from those before it."""
    fields: dict[str, Floats] = field(default_factory=dict)
    """What the loss reads, such as `advantages`: one value a target."""
    routed_experts: Ints | None = None
    reward: float = 0.0
    group: int = 0
    on_policy_from: int = 0
    """How many of the targets, at the start, were sampled from older weights than the trainer's."""
    sample: int | None = None
    """The index of its Sample. An episode whose history was rewritten has several trajectories with one index."""
    is_example: bool = False
    """It comes from a data file, and not from the policy."""
    prompt_id: int = 0
    """Equal for examples that answer the same prompt."""
    bound: bool = False
    """It must share a pass with the trajectory before it, and follow it there."""
    images: tuple[bytes, ...] = ()
    videos: tuple[Video, ...] = ()
    audios: tuple[Audio, ...] = ()

    @property
    def media(self) -> Media:
        return Media(self.images, self.videos, self.audios)


Batch: TypeAlias = list[Trajectory]


@dataclass(frozen=True)
class TrainResult:
    """What a step's training did."""

    metrics: dict[str, Any]
    advantages: list[float]
    """One for each trajectory: the mean over its targets."""
    bad_update: tuple[BadStep, Batch] | None = None
