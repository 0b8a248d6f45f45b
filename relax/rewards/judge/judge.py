"""Scores samples by asking a judge, wherever that runs."""

import hashlib
import json
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from relax.chat.reasoning import without_leading_reasoning
from relax.config.judge import JudgeSettings
from relax.rewards.judge import templates
from relax.rewards.judge.templates import Question
from relax.rewards.judge.verdicts import Reply, from_log_probs, from_text
from relax.rewards.results import Fault, Outcome, Score
from relax.sample import Messages, Sample

CACHED_VERDICTS = 100_000
UNREADABLE = "gave no verdict that could be read"

Ask: TypeAlias = Callable[[list[Messages], tuple[str, ...]], Awaitable[list[Reply]]]
"""One reply to each conversation. If verdicts are named, only their log-probs as the first token are wanted."""


def answer_of(sample: Sample) -> str:
    """A model grades the answer, and not the reasoning before it."""
    return (without_leading_reasoning(sample.response) if sample.answer is None else sample.answer).strip()


class Judge:
    def __init__(self, settings: JudgeSettings, ask: Ask) -> None:
        self._settings, self._ask, self.verdict_only = settings, ask, settings.genrm_verdict == "logprobs"
        self._cache: OrderedDict[bytes, float] = OrderedDict()

    async def decide(self, questions: list[Question]) -> list[float | Fault]:
        """The questions must allow the same verdicts. Each distinct one is asked once, and faults are not cached."""
        keys = [hashlib.blake2b(json.dumps(q.messages).encode(), digest_size=16).digest() for q in questions]
        found: dict[bytes, float | Fault] = {key: self._cache[key] for key in keys if key in self._cache}
        if new := {key: question for key, question in zip(keys, questions, strict=True) if key not in found}:
            verdicts = questions[0].verdicts
            replies = await self._ask([q.messages for q in new.values()], tuple(verdicts) if self.verdict_only else ())
            found |= {key: self._read(reply, verdicts) for key, reply in zip(new, replies, strict=True)}
        for key, value in found.items():
            if not isinstance(value, Fault):
                self._cache[key] = value
                self._cache.move_to_end(key)
        while len(self._cache) > CACHED_VERDICTS:
            self._cache.popitem(last=False)
        return [found[key] for key in keys]

    def _read(self, reply: Reply, verdicts: dict[str, float]) -> float | Fault:
        if reply.failure:
            return Fault(reply.failure)
        value = (from_log_probs if self.verdict_only else from_text)(reply, verdicts)
        if value is not None:
            return value
        advice = (
            "Raise max_response_len in --genrm-sampling-config." if reply.truncated and not self.verdict_only else ""
        )
        return Fault(UNREADABLE, f"The judge's reply ended with {reply.text[-300:]!r}. {advice}".strip())

    def criteria(self, metadata: dict[str, object]) -> str:
        return str(metadata.get("rubric") or self._settings.genrm_rubric)

    async def score(self, samples: list[Sample]) -> list[Outcome]:
        if self._settings.genrm_template == "reference":
            return await self.against_the_label(samples)
        if self._settings.genrm_template == "pairwise":
            return await self._against_each_other(samples)
        return await self._outcomes(
            [templates.rubric(s.prompt, self.criteria(s.metadata), answer_of(s), self.verdict_only) for s in samples]
        )

    async def against_the_label(self, samples: list[Sample]) -> list[Outcome]:
        return await self._outcomes(
            [templates.reference(s.prompt, s.label, answer_of(s), self.verdict_only) for s in samples]
        )

    async def _outcomes(self, questions: list[Question]) -> list[Outcome]:
        return [value if isinstance(value, Fault) else Score(value) for value in await self.decide(questions)]

    async def _against_each_other(self, samples: list[Sample]) -> list[Outcome]:
        """Compares each sample with its two neighbours in the group, as A and as B, which cancels position bias."""
        groups = defaultdict(list)
        for index, sample in enumerate(samples):
            groups[sample.group_index].append(index)
        pairs = [pair for ring in groups.values() for pair in zip(ring, ring[1:] + ring[:1], strict=True)]
        answers = [answer_of(sample) for sample in samples]
        contests = [(a, b) for a, b in pairs if answers[a] != answers[b]]
        questions = [
            templates.pairwise(
                samples[a].prompt, self.criteria(samples[a].metadata), answers[a], answers[b], self.verdict_only
            )
            for a, b in contests
        ]
        results = dict(zip(contests, await self.decide(questions), strict=True))
        totals, faults = [0.0] * len(samples), {}
        for a, b in pairs:
            if isinstance(value := results.get((a, b), 0.5), Fault):
                faults[a] = faults[b] = value
            else:
                totals[a], totals[b] = totals[a] + value, totals[b] + 1 - value
        return [faults.get(index) or Score(total / 2) for index, total in enumerate(totals)]
