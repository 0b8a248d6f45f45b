"""Reads this pod's role and the cluster's size from the scheduler's environment variables."""

import dataclasses
import os
import re
import socket

from relax.errors import UsageError
from relax.jobs import network
from relax.jobs.local import given_ip
from relax.jobs.processes import number_from

# Variables that count pods come first: under PyTorchJob, WORLD_SIZE may count processes.
COUNT_VARIABLES = ("PET_NNODES", "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES", "NNODES", "WORLD_SIZE")
RANK_VARIABLES = ("PET_NODE_RANK", "SLURM_NODEID", "NODE_RANK")


@dataclasses.dataclass(frozen=True)
class Pod:
    master: str
    name: str
    count: int
    rank: int | None

    @classmethod
    def from_environment(cls) -> "Pod":
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST") or ""
        master = os.environ.get("MASTER_ADDR", "").strip() or first_slurm_host(nodes)
        if not master:
            raise UsageError("MASTER_ADDR is not set. On every pod, set it to the name or address of the head's pod.")
        count = number_from(COUNT_VARIABLES, lowest=1)
        if count is None:
            raise UsageError("WORLD_SIZE is not set. On every pod, set it to the number of pods.")
        name = os.environ.get("POD_NAME", "").strip()
        # RANK is the pod's rank under an older PyTorchJob, but elsewhere may be a process's. So POD_NAME overrides it.
        rank = number_from([*RANK_VARIABLES, *([] if name else ["RANK"])], highest=count - 1)
        return cls(master, name or socket.gethostname(), count, rank)

    def is_head(self) -> bool | None:
        """None while the answer depends on a name that does not resolve yet."""
        if self.count == 1 or self.rank is not None:
            return not self.rank
        master_ip, own_ip = network.as_ip(self.master), network.as_ip(self.name)
        if master_ip and own_ip and (master_ip == own_ip or master_ip.is_loopback):
            return master_ip == own_ip
        if not master_ip and not own_ip and _first_label(self.master) == _first_label(self.name):
            return True
        if not (addresses := network.resolve(self.master)):
            return None
        if (given := given_ip()) and network.is_loopback(given):  # Several nodes on one machine.
            return given in addresses
        return self.name in addresses or not network.own_addresses().isdisjoint(addresses)

    @property
    def node_name(self) -> str:
        return self.name if self.rank is None else f"{self.name}-rank{self.rank}"

    def describe_missing(self, joined: list[str]) -> str:
        """Describes the missing nodes, given the `node_name` of each one that has joined."""
        text = f"{len(joined)} of {self.count} nodes have joined ({', '.join(sorted(joined))}); "
        text += f"{self.count - len(joined)} missing"
        ranks = [re.search(r"-rank(\d+)$", name) for name in joined]
        if all(ranks):
            absent = sorted(set(range(self.count)) - {int(match[1]) for match in ranks if match})
            text += f": rank {', '.join(map(str, absent))}"
        return text


def _first_label(name: str) -> str:
    return name.lower().partition(".")[0]


def first_slurm_host(nodes: str) -> str:
    """The first host of a list such as gpu[07-09,12],cpu3."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0].strip()
