"""Forms a cluster from pods that all run the same command, in any order."""

import contextlib
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from relax.errors import RelaxError, UsageError
from relax.jobs import auth, launch, local, network
from relax.jobs.client import Cluster
from relax.jobs.head import Head, Unreachable
from relax.jobs.node import Keeper, NodeSpec, new_folder
from relax.jobs.pod import Pod
from relax.jobs.processes import number_from

log = logging.getLogger(__name__)
T = TypeVar("T")

TIMEOUT_VARIABLE = "RELAX_CLUSTER_TIMEOUT_SEC"
POLL_SECONDS = 0.5


def _wait_for(attempt: Callable[[], T | None], situation: Callable[[], str]) -> T:
    """Calls `attempt` until it returns something other than None, and logs `situation()` every 30 seconds."""
    seconds = number_from([TIMEOUT_VARIABLE], lowest=1) or 900
    began = next_report = time.monotonic()
    while (result := attempt()) is None:
        if time.monotonic() - began > seconds:
            raise RelaxError(f"the cluster did not form in {seconds} s ({TIMEOUT_VARIABLE}): {situation()}.")
        if time.monotonic() >= next_report:
            log.info("Waiting: %s.", situation())
            next_report += 30
        time.sleep(POLL_SECONDS)
    return result


def join(command: Sequence[str]) -> int:
    """On the head, runs the script once every pod has joined. On a worker, returns when the head has ended."""
    pod = Pod.from_environment()
    if not auth.auth_is_off() and auth.find_token() is None:
        raise UsageError(
            "this pod has no auth token, and one made here would differ from the other pods'. Make one with "
            "`openssl rand -hex 32` and give it to every pod as a secret: in RAY_AUTH_TOKEN, or in a file named by "
            "RAY_AUTH_TOKEN_PATH. To run without, so that anyone on the network can run code, set "
            "RAY_AUTH_MODE=disabled."
        )
    port = number_from(["GCS_PORT"], 1, 65535) or network.GCS_PORT
    if _wait_for(pod.is_head, lambda: f"MASTER_ADDR ({pod.master}) does not resolve"):
        return _run_head(pod, port, command)
    return _run_worker(pod, port)


def _run_head(pod: Pod, port: int, command: Sequence[str]) -> int:
    launch.check_script(command[0])
    # A machine's own name often resolves to loopback, which other pods could not use.
    named = [ip for ip in network.resolve(pod.master) if ip in network.own_addresses() and not network.is_loopback(ip)]
    ip = local.given_ip() or next(iter(named), None) or network.main_address()
    log.info("%s is the head, at %s.", pod.name, network.join_address(ip, port))
    keeper, address = local.start_head(ip, port, parent_pid=os.getpid(), name=pod.node_name)
    finishing = threading.Event()

    def end_with_ray() -> None:
        keeper.process.wait()
        if not finishing.is_set():  # Otherwise a script that only sleeps would keep a dead cluster's pod for days.
            log.error("Ray's head processes on %s died. Ray's gcs_server.out and raylet.out say why.", pod.name)
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_ray, daemon=True).start()
    try:
        head = Head(address)
        _wait_for(
            lambda: len(head.nodes()) >= pod.count or None,
            lambda: pod.describe_missing([node.name for node in head.nodes()]),
        )
        log.info("All %d nodes have joined.", pod.count)
        # The cluster ends with this process, so we wait for the job even under RAY_NO_WAIT.
        return launch.run_script(Cluster(address), command, mode="spmd-multinode", wait=True)
    finally:
        finishing.set()
        keeper.stop()
        if pod.count > 1:  # Workers must see the port closed before the pod, and its address, disappear.
            time.sleep(4 * POLL_SECONDS)


def _run_worker(pod: Pod, port: int) -> int:
    num_gpus = number_from(["NUM_GPUS"])

    def reach_head() -> Head | None:
        with contextlib.suppress(Unreachable):
            for ip in network.resolve(pod.master):
                if network.is_listening(ip, port, 2) and (head := Head(network.join_address(ip, port))).nodes():
                    return head
        return None

    head = _wait_for(reach_head, lambda: f"no head answers at MASTER_ADDR ({pod.master}), port {port}")
    head.check_versions()
    ip = local.given_ip() or network.own_address_towards(head.host)
    keeper = Keeper(
        NodeSpec("worker", ip, new_folder(), os.getpid(), head.address, num_gpus=num_gpus, name=pod.node_name)
    )
    try:
        keeper.address()
        log.info("%s has joined %s as a worker, from %s.", pod.name, head.address, ip)
        while keeper.process.poll() is None and not _port_closed(head):
            time.sleep(POLL_SECONDS)
    except RelaxError:
        if not _port_closed(head):  # A short script can end before this node has finished joining.
            raise
    finally:
        keeper.stop()
    if network.is_listening(head.host, head.port):
        raise RelaxError(f"Ray's processes on {pod.name} died while the head lives. Ray's raylet.out says why.")
    log.info("The head has ended, so this worker does.")
    return 0


def _port_closed(head: Head) -> bool:
    """Whether the head's port is closed. A timeout may be a network fault, which the raylet tolerates for a minute."""
    try:
        socket.create_connection((head.host, head.port), timeout=2).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
