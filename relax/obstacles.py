"""Gathers all that stands in a job's way, so that one report lists it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from relax.errors import UsageError


@dataclass
class Obstacles:
    gathers: bool = True
    """If false, the first one is raised at once."""
    messages: list[str] = field(default_factory=list)
    set_aside: set[str] = field(default_factory=set)
    """Flags that were refused, and that the later checks do without."""

    def add(self, message: str, flag: str | None = None) -> None:
        """Without a `flag` of its own, a message that names one which was set aside is only a consequence of that."""
        if not self.gathers:
            raise UsageError(message)
        if message not in self.messages and (flag or not self.set_aside & set(re.findall(r"--[\w-]+", message))):
            self.messages.append(message)
        self.set_aside |= {flag} if flag else set()

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Runs one check, and goes on after its refusal."""
        try:
            yield
        except UsageError as error:
            if not self.gathers:
                raise
            self.add(str(error))
        except Exception:
            if not self.messages:  # Otherwise the check has tripped over something that was already refused.
                raise

    def error(self) -> UsageError:
        first, *others = self.messages
        listed = "".join("\n- " + message.replace("\n", "\n  ") for message in others)
        return UsageError(f"{first}\nAlso in the way:{listed}" if others else first)

    def raise_if_any(self) -> None:
        if self.messages:
            raise self.error()
