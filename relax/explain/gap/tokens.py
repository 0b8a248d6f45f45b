"""Experiments on the tokens: did the engine read and write others than the trainer was given?"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from relax.backends.models import load_tokenizer
from relax.explain.gap.case import LEAST_GAIN, Case, Cause, Scored, some_targets
from relax.explain.gap.rounding import Gap, engine_minus
from relax.rollout.generation import decode
from relax.sample import Ints, Trajectory

SEQUENCES = 3
FEWEST_TARGETS, MOST_TARGETS = 3, 32
"""How many log-probs must confirm an edit, and how many are looked at."""
LONGEST_DELETION = 3


@dataclass(frozen=True)
class Edit:
    kind: str
    description: str
    """It completes "the engine ..."."""
    edited: Trajectory


def turns_of(t: Trajectory) -> Ints:
    """Each target's turn, from 1. A turn is an unbroken run of sampled tokens."""
    return np.cumsum(np.diff(t.targets, prepend=-1) > 1)


def examine_tokens(case: Case) -> Cause | None:
    """Looks for the edit that makes a sequence's first bad turn agree. Most of the sequences tried must have one."""
    tokenizer = load_tokenizer(case.settings.hf_checkpoint, case.settings.trust_remote_code)
    tried = [each for each in case.off() if not each.recorded.media][:SEQUENCES]
    found: list[tuple[Scored, int, Edit, Gap]] = []
    for number, each in enumerate(tried):
        if repair := _repair(case, each, tokenizer):
            found.append((each, *repair))
        elif 2 * (number + 1 - len(found)) > len(tried):
            break
    if not found or 2 * len(found) < len(tried):
        return None
    first, turn, edit, left = found[0]
    case.trials["Changed tokens"] = f"the engine {edit.description}", left
    changes = [
        {"sample": s.recorded.sample, "turn": n, "kind": e.kind, "change": e.description} for s, n, e, _ in found
    ]
    return Cause(
        "changed_tokens",
        f"Tokens were changed between the engine and the trainer: at turn {turn} of sample {first.recorded.sample}, "
        f"the engine {edit.description}. Such an edit restores the engine's log-probs in {len(found)} of the "
        f"{len(tried)} sequences that were tried.",
        "Build each sample from the very token ids that the engine was sent and returned, with one log-prob for each "
        "token of the response. Never decode and encode them again. Look first at --custom-generate-function-path.",
        {"turn": turn, "changes": changes},
    )


def describe_onsets(case: Case) -> str:
    """Where the sequences begin to differ."""
    off, limit = case.off(), case.rounding.limit
    turns = Counter(int(turns_of(s.recorded)[s.recorded.on_policy_from + s.onset(limit)]) for s in off)
    where = ", ".join(f"{count} in turn {turn}" for turn, count in sorted(turns.items()))
    return f"{len(off)} of {len(case.scored)} sequences are off. The gap begins for {where}"


def _repair(case: Case, each: Scored, tokenizer: Any) -> tuple[int, Edit, Gap] | None:
    t, turns = each.recorded, turns_of(each.recorded)
    onset = t.on_policy_from + each.onset(case.rounding.limit)
    turn = int(turns[onset])
    own = np.flatnonzero((turns == turn) & (np.arange(len(turns)) >= t.on_policy_from))
    window = own[np.abs(own - onset) < MOST_TARGETS // 2]
    if len(window) < FEWEST_TARGETS:
        return None
    before = Gap.of([each.differences[window - t.on_policy_from]])
    starts, ends = t.targets[np.diff(turns, prepend=0) > 0][:turn], t.targets[np.diff(turns, append=0) != 0][: turn - 1]
    part = replace(some_targets(t, window), routed_experts=None)
    limit = Gap(*map(max, case.probe_limit, case.rounding.sequence_limit))
    for edit in (
        *_shifts(part),
        *_substitutions(case, part, int(t.targets[onset]), tokenizer),
        *_encoded_again(part, int(starts[-1]), tokenizer),
        *_context_edits(part, starts.tolist(), (ends + 1).tolist(), tokenizer),
    ):
        left = Gap.of(engine_minus(case.reference.log_probs([edit.edited]), [edit.edited]))
        if left.within(limit) and 2 * LEAST_GAIN * left.mean <= before.mean:
            return turn, edit, left
    case.notes += [("Changed tokens", "No edit of the tokens brings a sequence within rounding")]
    return None


def _quoted(tokenizer: Any, tokens: Any) -> str:
    text = decode(tokenizer, tokens)
    return repr(text if len(text) <= 40 else f"{text[:18]}…{text[-18:]}")


def _spliced(t: Trajectory, start: int, end: int, tokens: Any) -> Trajectory:
    """With these tokens in place of some that come before all the targets."""
    joined = np.concatenate([t.tokens[:start], np.asarray(tokens, t.tokens.dtype), t.tokens[end:]])
    return replace(t, tokens=joined, targets=t.targets + len(joined) - len(t.tokens))


def _shifts(t: Trajectory) -> Iterator[Edit]:
    for shift in (1, -1, 2, -2):
        inner = some_targets(t, slice(max(0, -shift), len(t.targets) - max(0, shift)))
        if len(inner.targets) >= FEWEST_TARGETS:
            where = f"{abs(shift)} {'later' if shift > 0 else 'earlier'}"
            description = f"gave each log-prob for the token {where} than the one that the trainer pairs it with"
            yield Edit("shifted", description, replace(inner, targets=inner.targets + shift))


@torch.no_grad()
def _substitutions(case: Case, t: Trajectory, place: int, tokenizer: Any) -> Iterator[Edit]:
    """The tokens that have the recorded log-prob at this place. The log-probs after it must confirm one."""
    if (t.targets > place).sum() < FEWEST_TARGETS - 1:
        return
    log_probs = (case.reference.logits(t, np.array([place]))[0] / case.settings.rollout_temperature).log_softmax(-1)
    distances = (log_probs - float(t.fields["rollout_log_probs"][t.targets == place][0])).abs()
    for token in distances.topk(4, largest=False).indices.tolist():
        theirs, ours = (f"{_quoted(tokenizer, [each])} (id {each})" for each in (token, t.tokens[place]))
        description = f"sampled {theirs} at position {place}, where the trainer has {ours}"
        yield Edit(
            "replaced", description, replace(t, tokens=np.where(np.arange(len(t.tokens)) == place, token, t.tokens))
        )


def _encoded_again(t: Trajectory, start: int, tokenizer: Any) -> Iterator[Edit]:
    context = t.tokens[:start].tolist()
    for skipped in (False, True):
        text = tokenizer.decode(context, skip_special_tokens=skipped, clean_up_tokenization_spaces=False)
        if (again := tokenizer.encode(text, add_special_tokens=False)) and again != context:
            description = f"read its context decoded{' without special tokens,' * skipped} and encoded again"
            yield Edit("encoded_again", description, _spliced(t, 0, start, again))


def _context_edits(t: Trajectory, starts: list[int], ends: list[int], tokenizer: Any) -> Iterator[Edit]:
    """Edits at the seams of the context: its start, the end of the last turn, and the start of this one."""
    start = starts[-1]
    seams = list(dict.fromkeys([start, *ends[-1:], 0]))
    sizes = [size for length in range(1, LONGEST_DELETION + 1) for size in (-length, length)]
    spans = [(min(seam, seam + size), max(seam, seam + size)) for seam in seams for size in sizes]
    if ends:  # The last turn, what followed it, or both.
        spans += [(starts[-2], ends[-1]), (ends[-1], start), (starts[-2], start)]
    for first, last in dict.fromkeys(spans):
        if 0 <= first < last <= start and last - first < start:
            description = f"did not read the {_quoted(tokenizer, t.tokens[first:last])} at position {first}"
            yield Edit("added", description, _spliced(t, first, last, []))
    newline, eos, bos = tokenizer.encode("\n", add_special_tokens=False), tokenizer.eos_token_id, tokenizer.bos_token_id
    pieces = [newline, tokenizer.encode(" ", add_special_tokens=False), [eos], [bos], [eos, *newline]]
    for seam, piece in ((seam, piece) for seam in seams for piece in pieces if piece and None not in piece):
        description = f"read a {_quoted(tokenizer, piece)} at position {seam}, which the trainer lacks"
        yield Edit("dropped", description, _spliced(t, seam, seam, piece))
