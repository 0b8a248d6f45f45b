"""A head on this machine that stays up between jobs."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from relax.errors import RelaxError, UsageError
from relax.jobs import auth, network, processes
from relax.jobs.head import Head, Unreachable
from relax.jobs.node import KEEPER_MODULE, Keeper, NodeSpec, new_folder, temp_base
from relax.jobs.processes import number_from

log = logging.getLogger(__name__)


def head_port() -> int:
    """GCS_PORT, else the port of a RAY_ADDRESS that names this machine, else Ray's default."""
    return number_from(["GCS_PORT"], 1, 65535) or _ray_address_port() or network.GCS_PORT


def _ray_address_port() -> int | None:
    with contextlib.suppress(UsageError):
        host, port = network.split_address(os.environ.get("RAY_ADDRESS", ""))
        if network.is_loopback(host) or host in network.own_addresses():
            return port
    return None


def given_ip() -> str | None:
    """Returns HOST_IP if it is an address of this machine. On Kubernetes it is often the host's, not the pod's."""
    ip = os.environ.get("HOST_IP", "").strip()
    return ip if ip in network.own_addresses() or (network.as_ip(ip) and network.is_loopback(ip)) else None


def _temp_dir(port: int) -> Path:
    # A job finds its cluster through a file in this folder, so two clusters must not share one.
    folder = temp_base() / ("ray" if port == network.GCS_PORT else f"ray-{port}")
    folder.mkdir(exist_ok=True)
    return folder


def start_head(ip: str, port: int, *, parent_pid: int | None, name: str | None = None) -> tuple[Keeper, str]:
    """Starts a head, and returns its keeper and its address."""
    dashboard_port = number_from(["DASHBOARD_PORT"], 1, 65535)
    num_gpus = number_from(["NUM_GPUS"])
    for variable, wanted in (("GCS_PORT", port), ("DASHBOARD_PORT", dashboard_port)):
        if wanted and network.is_listening(ip, wanted):
            raise RelaxError(f"port {wanted} is already in use on this machine. Set {variable} to a free one.")
    if auth.auth_is_off():
        log.warning("RAY_AUTH_MODE=disabled: whoever can reach this machine can run code on the cluster.")
    spec = NodeSpec(
        "head",
        ip,
        new_folder(),
        parent_pid,
        port=port,
        dashboard_port=dashboard_port,
        temp_dir=str(_temp_dir(port)),
        num_gpus=num_gpus,
        name=name,
    )
    keeper = Keeper(spec)
    try:
        return keeper, keeper.address()
    except BaseException:
        keeper.stop()
        raise


def _ensure_token() -> None:
    if auth.auth_is_off():
        return
    file = auth.default_token_file()
    if auth.find_token() is None:
        auth.write_new_token(file)
        log.info("Wrote a new auth token to %s.", file)
    elif not (os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")):
        with contextlib.suppress(OSError):  # It may be a read-only mount.
            file.chmod(0o600)


@contextlib.contextmanager
def _startup_lock(port: int) -> Iterator[None]:
    folder = os.open(_temp_dir(port), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def up() -> tuple[str, bool]:
    """Returns the address of the head on this machine, and whether it had to be started."""
    port = head_port()
    if os.environ.get("RAY_ADDRESS", "") not in ("", "auto", "local") and _ray_address_port() is None:
        log.warning("RAY_ADDRESS is not a head on this machine, so it is ignored. To submit to it, use ray-job.sh.")
    ip = given_ip() or network.main_address()
    with _startup_lock(port):
        for host in (ip, "127.0.0.1"):
            if network.is_listening(host, port):
                with contextlib.suppress(Unreachable):  # The listener is not Ray. `start_head` will report that.
                    address = Head(network.join_address(host, port)).address
                    log.info("Using the Ray cluster that is running at %s.", address)
                    return address, False
        _ensure_token()
        _, address = start_head(ip, port, parent_pid=None)
    (node,) = Head(address).nodes()
    undo = "relax cluster down" if port == network.GCS_PORT else f"GCS_PORT={port} relax cluster down"
    log.info("Started Ray at %s with %d CPUs and %d GPUs. To take it down: %s", address, node.cpus, node.gpus, undo)
    return address, True


def _listener(port: int) -> psutil.Process | None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(c.status == psutil.CONN_LISTEN and c.laddr.port == port for c in process.net_connections("tcp")):
                return process
    return None


def down() -> None:
    """Takes down the head that Relax started on this port, with everything that runs on it, and nothing else."""
    port = head_port()
    listener = _listener(port)
    if listener is None and not network.is_listening("127.0.0.1", port):
        log.info("No cluster is running on port %d.", port)
        return
    keeper = listener and listener.parent()
    if not keeper or KEEPER_MODULE not in keeper.cmdline():
        raise RelaxError(f"what listens on port {port} was not started by Relax under this user, so it is left alone.")
    keeper.terminate()
    if processes.wait_until_gone([keeper], 60):
        raise RelaxError(f"the cluster on port {port} is still running: its keeper, process {keeper.pid}, is stuck.")
    log.info("Took down the cluster on port %d.", port)
