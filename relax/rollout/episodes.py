"""Turns prompts into groups of samples."""

import bisect
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relax.backends.protocols import Completion, Request, Sampling
from relax.errors import RelaxError
from relax.sample import Batch, Group, Prompt, Sample, SampleStatus, Trajectory

Generate = Callable[[Sequence[Request]], Awaitable[list[list[Completion]]]]


def seed_of(*parts: object) -> int:
    """A sample's seed depends on which sample it is, and never on when or where it runs."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def response_text(tokenizer: Any, completion: Completion) -> str:
    """Without the stop token. Other special tokens stay, since some models mark their reasoning with them."""
    tokens = completion.tokens[:-1] if completion.finish == "stop" else completion.tokens
    return tokenizer.decode(tokens.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)


@dataclass(frozen=True)
class Episodes:
    """One turn a prompt. A response that a weight update interrupted goes on from its own token ids."""

    generate: Generate
    tokenizer: Any
    sampling: Sampling
    group_size: int
    seed: int

    async def run(self, prompts: dict[int, Prompt]) -> list[Group]:
        """One group for each prompt. Its key becomes the group's index, and decides its seeds."""
        pieces: dict[int, list[list[Completion]]] = {index: [[] for _ in range(self.group_size)] for index in prompts}
        while work := [item for index in prompts for item in self._requests(index, prompts[index], pieces[index])]:
            answers = await self.generate([request for request, _ in work])
            for (_, responses), completions in zip(work, answers, strict=True):
                for response, completion in zip(responses, completions, strict=True):
                    if len(completion.tokens) or completion.finish != "abort":
                        response.append(completion)
        return [
            [self._sample(index, number, prompt, response) for number, response in enumerate(pieces[index])]
            for index, prompt in prompts.items()
        ]

    def _requests(
        self, index: int, prompt: Prompt, responses: list[list[Completion]]
    ) -> list[tuple[Request, list[list[Completion]]]]:
        """What remains to be generated of a group, each request with the responses that it extends."""
        work = []
        if fresh := [number for number, response in enumerate(responses) if not response]:
            seeds = [seed_of(self.seed, index, number, 0) for number in fresh]
            work.append((Request(prompt.tokens, seeds, self.sampling), [responses[number] for number in fresh]))
        for number, response in enumerate(responses):
            if response and response[-1].finish == "abort":
                so_far = np.concatenate([piece.tokens for piece in response]).tolist()
                rest = replace(self.sampling, max_new_tokens=self.sampling.max_new_tokens - len(so_far))
                if rest.max_new_tokens > 0:
                    seeds = [seed_of(self.seed, index, number, len(so_far))]
                    work.append((Request(prompt.tokens + so_far, seeds, rest), [response]))
        return work

    def _sample(self, index: int, number: int, prompt: Prompt, pieces: list[Completion]) -> Sample:
        whole = pieces[-1]
        versions = np.broadcast_to(np.int32(whole.weight_version), whole.tokens.shape)
        if len(pieces) > 1:
            tokens, log_probs = (
                np.concatenate([p.tokens for p in pieces]),
                np.concatenate([p.log_probs for p in pieces]),
            )
            whole = replace(whole, tokens=tokens, log_probs=log_probs, text="")
            versions = np.repeat([p.weight_version for p in pieces], [len(p.tokens) for p in pieces])
        if not np.isfinite(whole.log_probs).all():
            raise RelaxError(
                f"the engine's log-probs are NaN under weight version {whole.weight_version}: the model has diverged. "
                "Lower --lr, and start again from an earlier checkpoint."
            )
        return Sample(
            index=index * self.group_size + number,
            group_index=index,
            prompt=prompt.prompt,
            label=prompt.label,
            metadata=dict(prompt.metadata),
            tokens=np.concatenate([np.array(prompt.tokens, np.int32), whole.tokens]),
            response=whole.text or response_text(self.tokenizer, whole),
            response_length=len(whole.tokens),
            rollout_log_probs=whole.log_probs,
            weight_versions=versions,
            routed_experts=whole.routed_experts,
            engine_seconds=sum(piece.seconds for piece in pieces),
            status=SampleStatus.COMPLETED if whole.finish == "stop" else SampleStatus.TRUNCATED,
        )


def trainable(group: Group) -> Group:
    """A sample whose reward failed is left out. It is never scored 0."""
    return [
        sample for sample in group if sample.reward is not None and not sample.remove_sample and sample.response_length
    ]


def to_batch(groups: list[Group], version: int) -> Batch:
    """The trainable samples, for a trainer that holds weights of this version."""
    batch = []
    spans: dict[tuple[int, int], np.ndarray] = {}  # Equal arrays that are one object travel once.
    for sample in (sample for group in groups for sample in trainable(group)):
        span = len(sample.tokens) - sample.response_length, len(sample.tokens)
        targets = spans[span] if span in spans else spans.setdefault(span, np.arange(*span, dtype=np.int32))
        trained = slice(None) if sample.loss_mask is None else np.flatnonzero(sample.loss_mask)
        versions = np.asarray(sample.weight_versions)[trained]
        assert sample.reward is not None
        trajectory = Trajectory(
            np.asarray(sample.tokens),
            targets if sample.loss_mask is None else targets[trained],
            {"rollout_log_probs": np.asarray(sample.rollout_log_probs, np.float32)[trained]},
            sample.routed_experts,
            sample.reward,
            sample.group_index,
            on_policy_from=bisect.bisect_left(versions, version),
        )
        batch.append(trajectory)
    return batch
