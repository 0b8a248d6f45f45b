"""The staleness buffer: decides how many groups may be in flight, and which are trained next.

Step s trains the weights of version s - 1. A group begun under version v may therefore be trained up to step
v + 1 + staleness, its due step. Groups are taken as they finish, unless that would crowd a slower one past its due
step. So the bound holds without throwing work away, and slow prompts are trained as often as quick ones.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class Buffer(Generic[T]):
    batch_size: int
    staleness: int
    last_step: int
    surplus: int = 0
    """The over-sampled groups, beyond what the steps need. Up to this many may miss their due step."""
    carries_over: bool = False
    """Those that miss it go on for the next step, unless they have finished."""
    step: int = 1
    """The next step to get a batch."""
    version: int = 0
    """The version of the engines' weights."""
    due: dict[int, int] = field(default_factory=dict)
    finished: dict[int, T] = field(default_factory=dict)

    @property
    def _horizon(self) -> int:
        return min(self.version + 1 + self.staleness, self.last_step)

    def vacancies(self) -> int:
        steps = self._horizon - self.step + 1
        return max(0, steps * self.batch_size + self.surplus - len(self.due)) if steps > 0 else 0

    def begin(self, index: int) -> None:
        self.due[index] = self._horizon

    def remove(self, index: int) -> None:
        del self.due[index]
        self.finished.pop(index, None)

    def take(self) -> tuple[dict[int, T], list[int]] | None:
        """The next step's groups, and the surplus that has now expired; None if the step must wait."""
        chosen = sorted(self.finished, key=lambda index: (self.due[index], index))[: self.batch_size]
        if len(chosen) < self.batch_size:
            return None
        left = Counter(self.due.values()) - Counter(self.due[index] for index in chosen)
        waiting = 0
        for due in sorted(left):
            waiting += left[due]
            if waiting > (due - self.step) * self.batch_size + self.surplus:
                return None
        taken = {index: self.finished[index] for index in sorted(chosen)}
        if self.carries_over:
            self.due |= dict.fromkeys(self.due.keys() - self.finished.keys(), self.step + 1)
        expired = [index for index, due in self.due.items() if due <= self.step and index not in taken]
        for index in [*taken, *expired]:
            self.remove(index)
        self.step += 1
        return taken, expired
