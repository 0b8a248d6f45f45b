"""Starts one Ray node under a keeper process, so that exactly that node can be removed later."""

import dataclasses
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

from relax.errors import RelaxError
from relax.jobs import processes
from relax.process import without_proxy

KEEPER_MODULE = "relax.jobs.keeper"

# A Unix socket's path holds 103 bytes on macOS, and Ray adds up to 64 to the folder that it is given.
MAX_TEMP_BASE_LENGTH = 24


def temp_base() -> Path:
    """The parent of Ray's temporary folder: RAY_TMPDIR or the system's default, or /tmp if too long for sockets."""
    base = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
    if len(bytes(base)) > MAX_TEMP_BASE_LENGTH:
        return Path("/tmp")
    base.mkdir(parents=True, exist_ok=True)
    return base


def new_folder() -> str:
    return tempfile.mkdtemp(prefix="relax-", dir=temp_base())


@dataclasses.dataclass(frozen=True)
class NodeSpec:
    role: Literal["private", "head", "worker"]
    ip: str
    folder: str  # For the keeper's own files. It is removed at the end.
    parent_pid: int | None  # The node ends when this process does. None: it runs until told to stop.
    head_address: str | None = None  # The head that a worker joins.
    port: int = 0
    dashboard_port: int | None = None
    temp_dir: str | None = None  # For Ray's files. None: its default.
    num_gpus: int | None = None
    name: str | None = None


def _python(folder: str) -> str:
    """Ray starts workers through bash without quoting the interpreter, so a path that needs quotes is symlinked."""
    python = Path(sys.executable)
    if shlex.quote(sys.executable) == sys.executable or not python.is_relative_to(sys.prefix):
        return sys.executable
    (link := Path(folder, "python")).symlink_to(sys.prefix)
    return str(link / python.relative_to(sys.prefix))


class Keeper:
    """The process that holds a node. It is started at once; `address()` waits until the node is up."""

    def __init__(self, spec: NodeSpec) -> None:
        self.log = Path(spec.folder) / "node.log"
        environment = os.environ | without_proxy([spec.ip])
        environment |= {"PATH": processes.path_with_our_python(), "RAY_USAGE_STATS_ENABLED": "0"}
        if spec.ip == "127.0.0.1" and spec.role == "head":  # Otherwise Ray replaces it with its guess at our address.
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        for name in ("RAY_ADDRESS", "RUNTIME_ENV_JSON", "RELAX_ENTRYPOINT_MODE", "RELAX_OWNER"):
            environment.pop(name, None)
        command = [_python(spec.folder), *processes.python_module(KEEPER_MODULE)[1:]]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, json.dumps(dataclasses.asdict(spec))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the driver, which still needs Ray while it winds down.
            )
        self._messages = self.log.open("rb")  # Stays readable after the keeper has removed its folder.

    def address(self) -> str:
        """Waits until the node is up, and returns the cluster's address."""
        assert self.process.stdout is not None
        with self.process.stdout as address_pipe, self._messages as messages:
            if address := address_pipe.readline().decode().strip():
                return address
            self.process.wait()
            lines = messages.read().decode(errors="replace").splitlines()
        reason = "\n".join([line for line in lines if "\tINFO " not in line][-15:])
        raise RelaxError(f"Ray did not start on this machine:\n{reason}")

    def stop(self) -> None:
        """Returns once the node's processes are gone."""
        self.process.terminate()
        self.process.wait()
