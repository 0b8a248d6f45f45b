"""Turns prompts into groups of samples, and samples into trajectories."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from relax.backends.protocols import Request, Sampling
from relax.chat.format import ChatFormat
from relax.rollout.generation import Generate, Whole, generate_whole, response_text, seed_of
from relax.sample import Batch, Group, Prompt, Sample, SampleStatus, Trajectory


class Episodes(Protocol):
    @property
    def group_size(self) -> int: ...

    async def run(self, prompts: dict[int, Prompt]) -> list[Group]:
        """One group for each prompt. Its key becomes the group's index, and decides its seeds."""
        ...


def new_sample(prompt: Prompt, index: int, number: int, group_size: int) -> Sample:
    return Sample(
        index=index * group_size + number,
        group_index=index,
        prompt=prompt.prompt,
        label=prompt.label,
        metadata=dict(prompt.metadata),
        multimodal_inputs={"images": list(prompt.images)} if prompt.images else None,
    )


@dataclass(frozen=True)
class OneTurn:
    generate: Generate
    format: ChatFormat
    sampling: Sampling
    group_size: int
    seed: int

    async def run(self, prompts: dict[int, Prompt]) -> list[Group]:
        numbers = range(self.group_size)
        requests = [
            Request(prompt.tokens, [seed_of(self.seed, index, n, 0) for n in numbers], self.sampling, prompt.images)
            for index, prompt in prompts.items()
        ]
        answers = await generate_whole(self.generate, requests)
        return [self._group(*item, wholes) for item, wholes in zip(prompts.items(), answers, strict=True)]

    def _group(self, index: int, prompt: Prompt, wholes: list[Whole]) -> Group:
        group = [self._sample(index, number, prompt, whole) for number, whole in enumerate(wholes)]
        markers, opened = self.format.reasoning_after_tokens(prompt.tokens)
        for sample in group:
            sample.answer = self.format.split(sample.response, markers, opened)[1]
        return group

    def _sample(self, index: int, number: int, prompt: Prompt, whole: Whole) -> Sample:
        sample, completion = new_sample(prompt, index, number, self.group_size), whole.completion
        sample.tokens = np.concatenate([np.array(prompt.tokens, np.int32), completion.tokens])
        sample.response = completion.text or response_text(self.format.tokenizer, completion)
        sample.response_length, sample.rollout_log_probs = len(completion.tokens), completion.log_probs
        sample.weight_versions, sample.routed_experts = whole.versions, completion.routed_experts
        sample.engine_seconds = completion.seconds
        sample.status = SampleStatus.COMPLETED if completion.finish == "stop" else SampleStatus.TRUNCATED
        return sample


def sampled_tokens(sample: Sample) -> int:
    """Those that the policy wrote, in all of an episode."""
    own = sample.response_length if sample.loss_mask is None else int(np.count_nonzero(sample.loss_mask))
    return own + sum(map(sampled_tokens, sample.continuations))


def trainable(group: Group) -> Group:
    """A sample that a fault of the outside left without a reward is left out."""
    return [
        s for s in group if s.reward is not None and not s.remove_sample and s.response_length and sampled_tokens(s)
    ]


def to_batch(groups: list[Group], version: int, penalty: Callable[[int, bool], float] = lambda *_: 0.0) -> Batch:
    """The trainable samples, for a trainer that holds weights of this version.

    `penalty` is taken off each reward, given the sample's length and whether it was cut off.
    """
    batch = []
    spans: dict[tuple[int, int], np.ndarray] = {}  # Equal arrays that are one object travel once.
    for sample in (sample for group in groups for sample in trainable(group)):
        assert sample.reward is not None
        reward = sample.reward - penalty(sampled_tokens(sample), sample.status is SampleStatus.TRUNCATED)
        for part in (sample, *sample.continuations):
            span = len(part.tokens) - part.response_length, len(part.tokens)
            targets = spans[span] if span in spans else spans.setdefault(span, np.arange(*span, dtype=np.int32))
            trained = slice(None) if part.loss_mask is None else np.flatnonzero(part.loss_mask)
            versions, fields = np.asarray(part.weight_versions)[trained], {}
            if len(part.rollout_log_probs):
                fields["rollout_log_probs"] = np.asarray(part.rollout_log_probs, np.float32)[trained]
            trajectory = Trajectory(
                np.asarray(part.tokens),
                targets if part.loss_mask is None else targets[trained],
                fields,
                part.routed_experts,
                reward,
                sample.group_index,
                on_policy_from=bisect.bisect_left(versions, version) if fields else len(versions),
                sample=sample.index,
                images=tuple((part.multimodal_inputs or {}).get("images", ())),
            )
            batch += [trajectory] * bool(len(versions))
    return batch
