"""The nodes of one engine. Each runs an SGLang server, and the one of node rank 0 takes all requests and weights."""

import contextlib
import json
import os
import random
import socket
from dataclasses import asdict, dataclass
from typing import Self

from relax.backends.interfaces import gloo_interface
from relax.errors import RelaxError

VARIABLE = "RELAX_ENGINE_SPAN"
PORTS_IN_A_ROW = 14
"""Under data-parallel attention, SGLang also binds ports up to 13 above that of --dist-init-addr."""
PORTS = range(20000, 32000)
"""Above those of Ray's workers, and below those that the kernel hands out while the servers are starting."""


@dataclass(frozen=True)
class Span:
    """A process learns its place from its environment, as it does its GPUs."""

    nodes: int = 1
    node_rank: int = 0
    address: str = "127.0.0.1"
    """This node's."""
    dist_init_addr: str = ""

    @classmethod
    def of_this_process(cls) -> Self:
        return cls(**json.loads(os.environ.get(VARIABLE, "{}")))

    @classmethod
    def over(cls, addresses: list[str], port: int) -> list[Self]:
        """One for each node. The port is free on the first."""
        host = f"[{addresses[0]}]" if ":" in addresses[0] else addresses[0]
        return [cls(len(addresses), rank, address, f"{host}:{port}") for rank, address in enumerate(addresses)]

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    def server_flags(self) -> list[str]:
        flags = ["--nnodes", str(self.nodes), "--node-rank", str(self.node_rank), "--dist-init-addr"]
        return [*flags, self.dist_init_addr] if self.nodes > 1 else []

    def server_variables(self) -> dict[str, str]:
        if self.nodes == 1:
            return {}
        return {"SGLANG_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": gloo_interface(self.address)}


def free_ports() -> int:
    """The first of as many free ports in a row as SGLang needs."""
    for first in random.SystemRandom().sample(PORTS, 100):
        with contextlib.suppress(OSError):
            for port in range(first, first + PORTS_IN_A_ROW):
                with socket.socket() as probe:
                    probe.bind(("", port))
            return first
    raise RelaxError(f"An engine found no {PORTS_IN_A_ROW} free ports in a row from {PORTS.start} to {PORTS.stop}.")
