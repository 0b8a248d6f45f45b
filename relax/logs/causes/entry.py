"""What an entry in the table of causes holds."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Cause:
    """A kind of failure. Each group of patterns has one RE2 pattern a line, matched in any letter case."""

    name: str
    advice: str
    signs: str = ""
    """Messages that state this cause."""
    symptoms: str = ""
    """Messages that bystanders also print when something else has failed. Any sign outranks them."""
    omens: str = ""
    """Warnings that a job can outlive. They count only if it fails in a way that they explain."""
    waits: str = ""
    """Warnings that a job repeats while it is stuck. They count until it moves on."""
    guesses: str = ""
    """For an exception with no sign. Matched against `MESSAGE @ INNERMOST FRAME AND ITS CODE @ OUTER FRAMES`."""
    words: str = ""
    """The last resort: words in the message of a ValueError, RuntimeError, AssertionError or the like."""
    own: str = ""
    """Relax's own last words: the message after `relax: error:`, if it quotes no library's sign."""
    explains: tuple[str, ...] = ()
    """The causes that this one brings about, and outranks when it came first. `unknown` is a bare death."""
    often_benign: bool = False
    """Whether healthy jobs also print its signs, as with an optional import. Then only an exception is sure."""
    retryable: bool = False
    """Whether submitting the same job again may well succeed."""

    def __deepcopy__(self, memo: object) -> "Cause":
        # Causes are compared by identity, also in a copy of the evidence.
        return self
