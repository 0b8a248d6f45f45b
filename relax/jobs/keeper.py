"""The process that starts a Ray node and, at the end, removes everything that descends from it.

`ray start` will not do: `ray stop`, its only undo, ends every Ray process on the machine, and its head asks cloud
metadata services where it runs and reports to Ray's statistics server, even with usage statistics off.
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

from relax.jobs import processes
from relax.jobs.node import NodeSpec

PR_SET_CHILD_SUBREAPER = 36
VITAL = ("gcs_server", "raylet")


def _start_private(spec: NodeSpec) -> Any:
    from ray._private import utils
    from ray._private.node import Node

    class Headless(Node):
        def start_api_server(self, **_: Any) -> None:
            """It serves the dashboard and usage statistics, and neither is wanted."""

    # Told that the dashboard's packages are missing, Ray starts its agent without metrics or an HTTP server.
    with mock.patch.object(utils, "get_dashboard_dependency_error", lambda: ImportError(), create=True):
        parameters = _parameters(spec, temp_dir=spec.folder, include_dashboard=False, no_monitor=True)
        return Headless(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)


def _start_head(spec: NodeSpec) -> Any:
    from ray._private.node import Node
    from ray._private.utils import write_ray_address

    class Discreet(Node):
        def start_api_server(self, **options: Any) -> None:
            # Only this process asks the metadata services, and only if ~/ray_bootstrap_config.yaml is missing.
            Path(spec.folder, "ray_bootstrap_config.yaml").write_text("{}\n")
            with processes.variables({"HOME": spec.folder, "PYTHONUSERBASE": site.getuserbase()}):
                super().start_api_server(**options)

    parameters = _parameters(
        spec,
        gcs_server_port=spec.port,
        include_dashboard=True,
        dashboard_host=spec.ip if spec.ip.startswith("127.") else "::" if ":" in spec.ip else "0.0.0.0",
        dashboard_port=spec.dashboard_port,
    )
    # `ray_init_cluster` has one effect: no report is sent to say that reports are off.
    node = Discreet(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    write_ray_address(node.address, None)  # Where Ray's own commands look when given no address.
    return node


def _start_worker(spec: NodeSpec) -> Any:
    from ray._private.node import Node

    return Node(_parameters(spec, gcs_address=spec.head_address), head=False, shutdown_at_exit=False)


def _parameters(spec: NodeSpec, **others: Any) -> Any:
    from ray._private.parameter import RayParams

    return RayParams(
        node_ip_address=spec.ip,
        node_name=spec.name or spec.ip,
        num_cpus=spec.num_cpus,
        num_gpus=spec.num_gpus,
        dashboard_agent_listen_port=0,
        **others,
    )


def _watch(node: Any, spec: NodeSpec) -> None:
    """Returns when the parent or one of Ray's vital processes has ended."""
    vital = [psutil.Process(entry.process.pid) for kind in VITAL for entry in node.all_processes.get(kind, [])]
    while spec.parent_pid in (None, os.getppid()) and all(map(processes.is_alive, vital)):
        time.sleep(0.25)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # Adopted orphans would stay zombies.
                pass


def _finish(spec: NodeSpec, node: Any, status: int) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for _ in range(5):  # A process may start another just before it is killed.
        processes.kill(psutil.Process().children(recursive=True), seconds=5)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if spec.role == "private":
        shutil.rmtree(spec.folder, ignore_errors=True)
    elif spec.role == "head" and node is not None:
        from ray._private.utils import read_ray_address

        if read_ray_address(node.temp_dir) == node.address:
            Path(node.temp_dir, "ray_current_cluster").unlink(missing_ok=True)
    os._exit(status)  # Ray's exit hooks would wait for the processes that are now gone.


def main(spec: NodeSpec) -> NoReturn:
    node = None
    signal.signal(signal.SIGTERM, lambda *_: _finish(spec, node, 0))
    if sys.platform == "linux":  # Orphans become our children instead of init's, so none escapes `_finish`.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        node = {"private": _start_private, "head": _start_head, "worker": _start_worker}[spec.role](spec)
        with answer:
            print(node.address, file=answer)
        _watch(node, spec)
    except Exception:
        traceback.print_exc()
    finally:
        _finish(spec, node, 1)


if __name__ == "__main__":
    main(NodeSpec(**json.loads(sys.argv[1])))
