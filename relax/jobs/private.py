"""The cluster that a run starts for itself. It listens on loopback, has its own token, and ends with the run."""

import contextlib
import importlib
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from relax.jobs import auth, processes
from relax.jobs.node import Keeper, NodeSpec, new_folder
from relax.process import collect_less_often

SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": None,
    "RAY_REDIS_ADDRESS": None,
    # Otherwise every process asks for the route to a public DNS server, to learn its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray would start an idle worker for each core. Our actors have their own environment, so cannot use them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray lowers its workers' priority to protect its own processes, which starves training on a busy laptop.
    "RAY_worker_niceness": "0",
    # There is no dashboard to read these.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}

RUNTIME_ENV = {"worker_process_setup_hook": f"{__name__}.prepare_worker"}


def prepare_worker() -> None:
    collect_less_often()
    _listen_on_loopback()


def _listen_on_loopback() -> None:
    """A Serve replica opens a gRPC port on every interface, and has no setting for it."""
    from grpc.aio._server import Server

    add_port = Server.add_insecure_port
    Server.add_insecure_port = lambda server, address: add_port(server, address.replace("[::]:", "127.0.0.1:"))


@contextlib.contextmanager
def private_cluster(num_gpus: int | None, serve: bool) -> Iterator[str]:
    """Yields the cluster's address, with this process's environment set up to join it."""
    folder = new_folder()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        token_file = Path(folder, "auth_token")
        auth.write_new_token(token_file)
        collectives = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
        stack.enter_context(processes.variables(SETTINGS | collectives | {"RAY_AUTH_TOKEN_PATH": str(token_file)}))
        keeper = Keeper(NodeSpec("private", "127.0.0.1", folder, os.getpid(), temp_dir=folder, num_gpus=num_gpus))
        stack.callback(keeper.stop)

        from ray._private import ray_constants

        # Ray reads its variable for this when it is imported, which may have happened already.
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        if serve:
            importlib.import_module("ray.serve")
        yield keeper.address()
