"""Starts one Ray node under a keeper process, so that exactly that node can be removed later."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

from relax.errors import RelaxError


@dataclasses.dataclass(frozen=True)
class NodeSpec:
    role: Literal["private", "head", "worker"]
    ip: str
    folder: str  # For the keeper's own files. A private node removes it at the end.
    parent_pid: int | None  # The node ends when this process does. None: it runs until told to stop.
    head_address: str | None = None  # Of a worker.
    port: int = 0
    dashboard_port: int | None = None
    temp_dir: str | None = None  # For Ray's files. None: its default.
    num_gpus: int | None = None
    name: str | None = None


class Keeper:
    """The process that holds a node. It is started at once; `address()` waits until the node is up."""

    def __init__(self, spec: NodeSpec) -> None:
        self.log = Path(spec.folder) / "node.log"
        # Jobs run `python3`, which must be the one that has Ray even if its environment was never activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        environment = os.environ | {"PATH": path, "RAY_USAGE_STATS_ENABLED": "0"}
        for name in ("RAY_ADDRESS", "RUNTIME_ENV_JSON", "RELAX_ENTRYPOINT_MODE", "RELAX_OWNER"):
            environment.pop(name, None)
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "relax.jobs.keeper", json.dumps(dataclasses.asdict(spec))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the driver, which still needs Ray while it winds down.
            )
        self._messages = self.log.open("rb")  # Stays readable after a private keeper has removed its folder.

    def address(self) -> str:
        """The cluster's address."""
        assert self.process.stdout is not None
        with self.process.stdout as answer, self._messages as messages:
            if address := answer.readline().decode().strip():
                return address
            self.process.wait()
            reason = "\n".join(messages.read().decode(errors="replace").splitlines()[-15:])
        raise RelaxError(f"Ray did not start on this machine:\n{reason}")

    def stop(self) -> None:
        """Returns once the node's processes are gone."""
        self.process.terminate()
        self.process.wait()
