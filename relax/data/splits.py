"""Selects a folder's files, or a data set's splits, by split name."""

import re
from collections.abc import Sequence

from relax.errors import BadRow

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[a-z]+|\d+", re.sub(r"(held|hold)[ _-]out|(train|test|val|dev|eval)set", r"\1\2 ", spaced))


def split_of(name: str) -> str:
    """`train`, `test` or `validation`, by the last such word of a path or a name. Without one, it is `train`."""
    words = [{"held": "heldout", "hold": "holdout"}.get(word, word) for word in _words(name)]
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), "train")


def choose(names: Sequence[str], split: str, held_out: bool) -> list[str]:
    """Those of the files' `names` that belong to `split`. Without one, training takes no test or validation file."""
    if split in SPLIT_WORDS:
        chosen = [name for name in names if split_of(name) == SPLIT_WORDS[split]]
    elif split:
        chosen = [name for name in names if f" {' '.join(_words(split))} " in f" {' '.join(_words(name))} "]
    else:
        order = ("test", "validation", "train") if held_out else ("train",)
        chosen = next(filter(None, ([name for name in names if split_of(name) == each] for each in order)), [])
    if chosen:
        return chosen
    listing = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
    if split:
        raise BadRow(f"there is no split {split!r}. There are: {listing}")
    raise BadRow(
        f"it holds only held-out data ({listing}), which is not trained on unless you ask for it. Name such a file "
        f"itself, or add :{split_of(names[0])} to the folder or data set"
    )
