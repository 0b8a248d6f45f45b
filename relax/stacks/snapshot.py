"""What is known of one process. It holds names of functions and files, and never a variable or a command line."""

from dataclasses import dataclass, field
from typing import NamedTuple

RANK, ENGINE, JUDGE, REWARD_MODEL = "rank", "engine", "judge", "reward model"
CONTROLLER = "controller"
ALL_ROLES = "process"
"""The role of a run in one process."""
FOLLOWER_OF = "follower of "
"""Before a role: a process that only keeps that role's server on a further node."""


class Frame(NamedTuple):
    function: str
    file: str
    line: int


@dataclass
class Thread:
    frames: list[Frame]
    """Outermost first."""
    holds_gil: bool = False


@dataclass
class Collective:
    """An entry of torch's flight recorder."""

    group: str
    """The process group and its backend. Every rank has the same name for it."""
    ranks: list[int]
    number: int
    """Its place among the group's collectives, from 1. 0 for a send or a receive."""
    operation: str
    inputs: str
    finished: bool


@dataclass
class Snapshot:
    role: str
    index: int
    count: int
    """How many processes the role should have, or 0 if that may change."""
    pid: int
    node: str
    child: str = ""
    """The name of a process that the role has started, such as SGLang's scheduler."""
    state: str = ""
    """As the kernel has it, in psutil's words."""
    source: str = ""
    """How the stacks were read: `itself`, `py-spy` or `signal`."""
    problem: str = ""
    """Why there are no stacks."""
    threads: list[Thread] = field(default_factory=list)
    tasks: list[list[Frame]] = field(default_factory=list)
    """Where each distinct asyncio task waits."""
    collectives: list[Collective] = field(default_factory=list)
    """The unfinished ones, and each group's latest."""
    calls: int = 0
    """How many pieces of work it has finished."""
    moved: bool = False
    """Whether it got anywhere while it was watched."""
    busy: bool = False
    """Whether it used the CPU or the disk meanwhile."""

    @property
    def name(self) -> str:
        own = f"the {self.role}" if self.role in (CONTROLLER, ALL_ROLES) else f"{self.role} {self.index}"
        return f"{own}'s {self.child}" if self.child else own

    @property
    def stopped(self) -> bool:
        return self.state == "stopped"

    @property
    def blocked(self) -> bool:
        """Whether a call that holds the GIL kept it from answering."""
        if self.child or self.stopped:
            return False
        return self.source == "signal" or any(thread.holds_gil for thread in self.threads)
