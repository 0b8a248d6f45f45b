"""A gRPC client for the GCS server on a cluster's head. It works from any host.

Ray's own client retries for minutes when nothing answers and can abort the process over a token. This one has a
deadline, ignores HTTP proxies, and finds out by itself whether the cluster wants a token.
"""

import dataclasses
import json
import platform
from typing import Any

from relax.errors import RelaxError
from relax.jobs import auth, network
from relax.jobs.processes import number_from

TIMEOUT_SECONDS = 20


class Unreachable(RelaxError):
    """The cluster does not respond. A retry may succeed."""


class Refused(RelaxError):
    """The cluster responds, but rejects our token."""


@dataclasses.dataclass(frozen=True)
class Node:
    ip: str
    name: str
    is_head: bool
    cpus: float
    gpus: float


def auth_error(address: str, token: str | None) -> Refused:
    problem = "refused our auth token" if token else "wants an auth token, and there is none here"
    return Refused(
        f"the Ray cluster at {address} {problem}. Run `ray get-auth-token` on its head, and put the result in "
        "~/.ray/auth_token, in a file named by RAY_AUTH_TOKEN_PATH, or in RAY_AUTH_TOKEN."
    )


def local_address() -> str:
    """The address of a cluster on this machine: GCS_PORT's, else that of the last one started, else the default."""
    from ray._private.utils import read_ray_address

    port = number_from(["GCS_PORT"], 1, 65535)
    return (None if port else read_ray_address()) or network.join_address("127.0.0.1", port or network.GCS_PORT)


class Head:
    def __init__(self, address: str) -> None:
        self.host, self.port = network.split_address(local_address() if address == "auto" else address)
        self.address = network.join_address(self.host, self.port)
        self.token = ours = None if auth.auth_is_off() else auth.find_token()
        self._cluster_id: str | None = None
        try:
            self._connect()
        except Refused:
            self.token = None  # A cluster with auth switched off refuses any token.
            try:
                self._connect()
            except Refused:
                raise auth_error(self.address, ours) from None

    def _connect(self) -> None:
        self._cluster_id = self._call("NodeInfo", "GetClusterId").cluster_id.hex()
        self.nodes()

    def _call(self, service: str, method: str, **fields: Any) -> Any:
        import grpc
        from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

        headers = {"authorization": self.token and f"Bearer {self.token}", "ray_cluster_id": self._cluster_id}
        with grpc.insecure_channel(self.address, options=[("grpc.enable_http_proxy", 0)]) as channel:
            call = getattr(getattr(gcs_service_pb2_grpc, f"{service}GcsServiceStub")(channel), method)
            request = getattr(gcs_service_pb2, f"{method}Request")(**fields)
            try:
                return call(request, timeout=TIMEOUT_SECONDS, metadata=[item for item in headers.items() if item[1]])
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise auth_error(self.address, self.token) from None
                raise Unreachable(
                    f"no Ray cluster answers at {self.address}. Check that it is running, and that this is the "
                    f"head's own port ({network.GCS_PORT} by default), not the dashboard's."
                ) from None

    def _kv_get(self, namespace: str, key: str) -> str:
        reply = self._call("InternalKV", "InternalKVGet", namespace=namespace.encode(), key=key.encode())
        return str(reply.value.decode())

    def nodes(self) -> list[Node]:
        """The live nodes."""
        return [
            Node(
                node.node_manager_address,
                node.node_name,
                node.is_head_node,
                node.resources_total.get("CPU", 0),
                node.resources_total.get("GPU", 0),
            )
            for node in self._call("NodeInfo", "GetAllNodeInfo").node_info_list
            if node.state == node.ALIVE
        ]

    def dashboard(self) -> str:
        """The dashboard's HOST:PORT as the head knows it; empty if there is none."""
        return self._kv_get("dashboard", "dashboard")

    def check_versions(self) -> None:
        theirs = json.loads(self._kv_get("cluster", "CLUSTER_METADATA") or "{}")
        check_versions(self.address, theirs.get("ray_version"), theirs.get("python_version"))


def check_versions(address: str, ray_version: str | None, python_version: str | None) -> None:
    import ray

    ours = platform.python_version()
    same_python = python_version is None or python_version.split(".")[:2] == ours.split(".")[:2]
    if ray_version not in (None, ray.__version__) or not same_python:
        with_python = f" on Python {python_version}" if python_version else ""
        raise RelaxError(
            f"version mismatch: the cluster at {address} runs Ray {ray_version}{with_python}, and this is "
            f"Ray {ray.__version__} on Python {ours}. Use the cluster's image, or install its versions here."
        )
