"""What `relax explain` answers."""

from dataclasses import dataclass, field
from typing import Any

from relax.record.text import printable, table


@dataclass(frozen=True)
class Explanation:
    cause: str
    """A stable name for scripts, such as `rounding` or `bad_samples`."""
    summary: str
    """The answer, in a sentence or two."""
    is_fault: bool
    """Something is wrong, so the command exits with 1."""
    step: int | None = None
    evidence: list[tuple[str, str]] = field(default_factory=list)
    """Lines for the reader, each with its heading. An empty heading continues the one above."""
    advice: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    """The measurements as plain data. Only --json prints them."""

    def as_text(self) -> str:
        paragraphs = [printable(self.summary), table(self.evidence) if self.evidence else "", printable(self.advice)]
        return "\n\n".join(filter(None, paragraphs))

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"evidence": [{"heading": heading, "text": text} for heading, text in self.evidence]}
