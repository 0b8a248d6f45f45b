"""Failures that Relax can explain. The command line prints their message and no traceback."""

import difflib
from collections.abc import Iterable


class RelaxError(Exception):
    """The job failed, for the reason in the message."""

    exit_status = 1


class UsageError(RelaxError):
    """Bad usage, settings or input. The message names the cause and the place."""

    exit_status = 2


class Diverged(RelaxError):
    """The weights are of no use any more, so they are not saved."""


class TrainerLost(RelaxError):
    """A trainer rank is dead or stuck. The run can go on from its last checkpoint."""


class IncompleteWeights(RelaxError):
    """An engine lacks a tensor after a sync. Another engine would lack it too."""


class BadRow(Exception):
    """A fault in a row of data or in a conversation. Whoever knows where it came from turns it into a UsageError."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, to append to a message; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
