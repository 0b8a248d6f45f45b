"""Turns Ray's errors into messages."""

import re

from ray.exceptions import RayTaskError

from relax.errors import RelaxError

_GUESSES = re.compile("There are some potential root causes|Some common causes include")


def explain(error: BaseException) -> str:
    """Our own message as it is; for anything else, its last line and then the remote traceback."""
    if not isinstance(error, RayTaskError):
        # Ray indents the ids of a dead actor, and follows the reason with a list of guesses.
        text = " ".join(line for line in str(error).splitlines() if not line.startswith("\t"))
        return _GUESSES.split(text)[0].strip() or type(error).__name__
    if isinstance(error.cause, RelaxError):
        return str(error.cause)
    # Ray derives the error's class from its cause's, and for a native exception that loses the attribute.
    return f"{type(error.cause).__name__}: {error.cause}\n{getattr(error, 'traceback_str', '')}".rstrip()
