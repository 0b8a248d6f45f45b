"""The process that starts a Ray node and, at the end, removes everything that descends from it.

`ray start` is unsuitable. It can only be undone by `ray stop`, which ends every Ray process on the machine. Its head
also queries cloud metadata services and reports to Ray's statistics server, even with usage statistics off.
"""

import contextlib
import ctypes
import json
import os
import resource
import shutil
import signal
import site
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import psutil

from relax.jobs import auth, processes
from relax.jobs.node import NodeSpec
from relax.liveness import is_alive

PR_SET_CHILD_SUBREAPER = 36
VITAL = ("gcs_server", "raylet")


def _start_private(spec: NodeSpec) -> Any:
    from ray import _raylet
    from ray._private import services
    from ray._private.node import Node

    start_process = services.start_ray_process

    def without_agent(command: list[str], *others: Any, **options: Any) -> Any:
        flag = "--dashboard_agent_command="
        # The raylet lives only as long as its agent. This one waits on a pipe that the raylet holds.
        command = [f'{flag}/bin/sh -c "read _"' if word.startswith(flag) else word for word in command]
        with processes.variables({"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}):
            return start_process(command, *others, **options)

    class NoDashboardNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """Does nothing. The API server provides the dashboard and usage statistics, which are not needed."""

        def start_raylet(self, *others: Any, **options: Any) -> None:
            # Skip the dashboard agent, the slowest process to start. The raylet waits for its ports, so record dummies.
            for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                _raylet.persist_port(self._session_dir, self._node_id, getattr(_raylet, f"{port}_PORT_NAME"), -1)
            with mock.patch.object(services, "start_ray_process", without_agent):
                super().start_raylet(*others, **options)

    parameters = _parameters(spec, include_dashboard=False, no_monitor=True)
    return NoDashboardNode(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)


def _start_head(spec: NodeSpec) -> Any:
    from ray._private.node import Node

    class NoTelemetryNode(Node):
        def start_api_server(self, **options: Any) -> None:
            # Only the API server queries the metadata services, and only if ~/ray_bootstrap_config.yaml is missing.
            Path(spec.folder, "ray_bootstrap_config.yaml").write_text("{}\n")
            overrides = {"HOME": spec.folder, "PYTHONUSERBASE": site.getuserbase()}
            if not os.environ.get("RAY_AUTH_TOKEN_PATH") and auth.default_token_file().exists():
                overrides["RAY_AUTH_TOKEN_PATH"] = str(auth.default_token_file())
            with processes.variables(overrides):
                super().start_api_server(**options)

    parameters = _parameters(
        spec,
        gcs_server_port=spec.port,
        include_dashboard=True,
        dashboard_host=spec.ip if spec.ip.startswith("127.") else "::" if ":" in spec.ip else "0.0.0.0",
        dashboard_port=spec.dashboard_port,
    )
    # The only effect of `ray_init_cluster` is to suppress the report that says usage statistics are off.
    return NoTelemetryNode(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)


def _start_worker(spec: NodeSpec) -> Any:
    from ray._private.node import Node

    return Node(_parameters(spec, gcs_address=spec.head_address), head=False, shutdown_at_exit=False)


def _parameters(spec: NodeSpec, **others: Any) -> Any:
    from ray._private.parameter import RayParams

    return RayParams(
        node_ip_address=spec.ip,
        node_name=spec.name or spec.ip,
        temp_dir=spec.temp_dir,
        num_gpus=spec.num_gpus,
        dashboard_agent_listen_port=0,
        **others,
    )


def _watch(node: Any, spec: NodeSpec) -> None:
    """Returns when the parent or one of Ray's vital processes has ended."""
    vital = [psutil.Process(entry.process.pid) for kind in VITAL for entry in node.all_processes.get(kind, [])]
    while spec.parent_pid in (None, os.getppid()) and all(map(is_alive, vital)):
        time.sleep(0.25)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # Adopted orphans would stay zombies.
                pass


def _shutdown(spec: NodeSpec, node: Any, status: int) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for _ in range(5):  # A process may start another just before it is killed.
        processes.kill(psutil.Process().children(recursive=True), seconds=5)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    shutil.rmtree(spec.folder, ignore_errors=True)
    if spec.role == "head" and node is not None:
        with contextlib.suppress(OSError):
            pointer = Path(node.temp_dir, "ray_current_cluster")
            if pointer.read_text() == node.address:
                pointer.unlink()
    os._exit(status)  # Ray's exit hooks would wait for the processes that are now gone.


def main(spec: NodeSpec) -> NoReturn:
    node = None
    signal.signal(signal.SIGTERM, lambda *_: _shutdown(spec, node, 0))
    if sys.platform == "linux":  # Orphans become our children instead of init's, so `_shutdown` finds them all.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    address_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        node = {"private": _start_private, "head": _start_head, "worker": _start_worker}[spec.role](spec)
        # Ray's commands, and the jobs that it starts, read this file to find their cluster.
        Path(node.temp_dir, "ray_current_cluster").write_text(node.address)
        with address_pipe:
            print(node.address, file=address_pipe)
        _watch(node, spec)
    except Exception:
        traceback.print_exc()
    finally:
        _shutdown(spec, node, 1)


if __name__ == "__main__":
    main(NodeSpec(**json.loads(sys.argv[1])))
