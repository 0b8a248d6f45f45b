"""Takes secrets out of token ids before a batch is stored, since ids can be decoded."""

import bisect
import operator
from dataclasses import replace
from typing import Any

from relax.masking import masked_data
from relax.sample import Batch, Ints, Trajectory


def have_secrets(sequences: list[Ints], tokenizer: Any) -> list[bool]:
    texts = [tokenizer.decode(tokens.tolist()) for tokens in sequences]
    return list(map(operator.ne, texts, masked_data(texts)))


def without_secrets(batch: Batch, tokenizer: Any) -> Batch:
    """Each token of a secret becomes an asterisk, so lengths stay. A trajectory without one is returned as it is."""
    filler = tokenizer.encode("*", add_special_tokens=False)[-1]

    def has_secret(tokens: Ints) -> bool:
        return have_secrets([tokens], tokenizer)[0]

    def cleaned(t: Trajectory) -> Trajectory:
        tokens, done = t.tokens.copy(), 0
        while has_secret(rest := tokens[done:]):
            end = bisect.bisect(range(len(rest)), False, key=lambda stop: has_secret(rest[:stop]))
            start = bisect.bisect(range(end), False, key=lambda first: not has_secret(rest[first:end])) - 1
            rest[start:end] = filler
            done += end
        return replace(t, tokens=tokens) if done else t

    return list(map(cleaned, batch))
