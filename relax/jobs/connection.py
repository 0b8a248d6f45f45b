"""Connects this process to Ray as a driver."""

import contextlib
import dataclasses
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from relax.errors import RelaxError, UsageError
from relax.jobs import auth, network, ownership, private, processes
from relax.process import without_proxy


@dataclasses.dataclass(frozen=True)
class Connection:
    token: str | None = dataclasses.field(repr=False)  # None if the cluster has auth switched off.
    private: bool


@contextlib.contextmanager
def connect(address: str | None, *, num_gpus: int | None = None, serve: bool = False) -> Iterator[Connection]:
    """Joins the cluster at `address` or RAY_ADDRESS, which Ray sets inside its jobs.

    With neither, or with "local", starts a private cluster that has `num_gpus` logical GPUs (None: those detected).
    `serve` imports Ray Serve, which takes seconds, while the cluster starts.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with contextlib.ExitStack() as stack:
        stack.enter_context(processes.variables(without_proxy()))
        if address == "local":
            address = stack.enter_context(private.private_cluster(num_gpus, serve))
            connection = Connection(auth.find_token(), private=True)
        else:
            address, token = stack.enter_context(_existing_cluster(address))
            connection = Connection(token, private=False)
        # A submitted job has a runtime env already, and any key of ours could clash with it.
        stack.enter_context(_driver(address, private.RUNTIME_ENV if connection.private else {}))
        stack.enter_context(processes.variables(ownership.owner_environment()))
        yield connection


@contextlib.contextmanager
def _existing_cluster(address: str) -> Iterator[tuple[str, str | None]]:
    from relax.jobs.head import Head

    if "://" in address:
        raise UsageError(f"a run joins its cluster at the head's HOST:PORT, not at {address}. Try `relax submit`.")
    head = Head(address)
    head.check_versions()
    nodes = [node.ip for node in head.nodes()]
    if not processes.has_ray_node():
        raise UsageError(f"this machine is not a node of the cluster at {head.address}. Use `relax submit` from here.")
    # Ray replaces a loopback address by a guess at this machine's own, where the head may not listen.
    own = next((ip for ip in nodes if ip in network.own_addresses()), head.host)
    address = network.join_address(own if network.is_loopback(head.host) else head.host, head.port)
    mode = {"RAY_AUTH_MODE": "token" if head.token else "disabled"}
    with processes.variables(mode | without_proxy(nodes)):
        yield address, head.token


@contextlib.contextmanager
def _driver(address: str, runtime_env: dict[str, str]) -> Iterator[None]:
    import ray
    from ray._private import auto_init_hook

    # Otherwise a thread that calls Ray after we have left starts a cluster with Ray's defaults, or joins another.
    auto_init_hook.enable_auto_connect = False
    auth.reload_ray_auth()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, runtime_env=dict(runtime_env) or None, logging_level=logging.WARNING)
        except ConnectionError as error:
            raise RelaxError(f"could not join the Ray cluster at {address}: {error.__cause__ or error}") from None
        _print_own_workers_only()
        yield
    finally:
        _stop_serve_polls()
        ray.shutdown()
        if serve := sys.modules.get("ray.serve.context"):
            serve._set_global_client(None)  # It would go on calling the last cluster's controller.
        if threading.current_thread() is threading.main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)


def _stop_serve_polls() -> None:
    """Serve's handles poll its controller from a thread of their own, and go on after their shutdown and Ray's."""
    router = sys.modules.get("ray.serve._private.router")
    if router and (loop := router.SingletonThreadRouter._asyncio_loop):
        for each in gc.get_objects():  # Serve keeps no list of them.
            if type(each) is router.LongPollClient:
                each.stop()
        caught_up = threading.Event()
        loop.call_soon_threadsafe(caught_up.set)
        caught_up.wait(10)


def _print_own_workers_only() -> None:
    """Serve makes a driver print the output of every job on the cluster, so a neighbour's fault would seem ours."""
    import ray
    from ray._private.ray_logging import global_worker_stdstream_dispatcher as dispatcher

    job = ray.get_runtime_context().get_job_id()

    def is_ours(output: dict[str, Any]) -> bool:
        kind, _, rest = (output.get("actor_name") or "").partition(":")
        if kind == "ServeReplica":  # Replicas run under the job that started Serve, whoever deployed them.
            return ownership.owner_of_name(rest.partition(":")[0]) == job
        return not output.get("job") or output["job"] == job

    dispatcher.handlers = [
        (name, lambda output, show=show: show(output) if is_ours(output) else None)
        for name, show in dispatcher.handlers
    ]
