"""The type of an entry in the table of causes."""

from dataclasses import dataclass

# For a guess: the exception was not raised by the user's code.
NOT_USERS = "@ (?:framework|library)"


@dataclass(frozen=True, eq=False)
class Cause:
    """A kind of failure. Each group of patterns has one RE2 pattern per line, matched case-insensitively."""

    name: str
    advice: str
    definite: str = ""
    """Messages that state this cause."""
    symptoms: str = ""
    """Messages that a process also prints when something else has failed. Any `definite` match outranks them."""
    warnings: str = ""
    """Warnings that a job can survive. They count only if it fails in a way that they explain."""
    waits: str = ""
    """Warnings that a job repeats while it is stuck. They count until it moves on."""
    guesses: str = ""
    """For other exceptions. Matched against `MESSAGE @ OWNER INNERMOST FRAME AND ITS CODE @ OUTER FRAMES`.

    The owner of the code that raised is `user`, `framework` or `library`.
    """
    overrides: str = ""
    """Like `guesses`, for exceptions whose place says more than their message, which alone would name another cause."""
    fallback: str = ""
    """Like `guesses`, but used only if no guess and no keyword fits."""
    keywords: str = ""
    """Words in the message of a ValueError, RuntimeError, AssertionError or the like."""
    own: str = ""
    """Patterns for the message after `relax: error:`, used if it quotes no library error that is recognised."""
    explains: tuple[str, ...] = ()
    """The causes that this one leads to, and outranks if it came first. `unknown` is a crash with no message."""
    often_benign: bool = False
    """Whether healthy jobs also print its messages, as for an optional import. Then only an exception is definite."""
    retryable: bool = False
    """Whether submitting the same job again may well succeed."""

    def __deepcopy__(self, memo: object) -> "Cause":
        # Causes are compared by identity, also in a copy of the evidence.
        return self
