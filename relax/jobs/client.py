"""Submits, lists and stops jobs through the Ray dashboard's HTTP API. It works from any host that holds the token."""

import dataclasses
import logging
import os
import time
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from relax.errors import RelaxError, UsageError
from relax.jobs import auth, head, network, processes
from relax.jobs.head import Head, Node, Refused, Unreachable
from relax.process import without_proxy

GRACE_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"  # In a job's variables: seconds from SIGTERM to SIGKILL.


@dataclasses.dataclass(frozen=True)
class JobState:
    id: str
    status: str  # PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED.
    message: str = ""  # Ray's status message.
    exit_code: int | None = None
    entrypoint: str = ""
    driver_id: str | None = None  # Set once the job has connected to Ray.
    node_id: str | None = None  # The node with its log. None until it has started, or if it was not submitted.
    agent_url: str | None = None  # The URL of Ray's dashboard agent on that node.
    started: float = 0  # Unix seconds, on the cluster's clock.
    finished: float = 0
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    variables: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def from_json(cls, job: dict[str, Any]) -> "JobState":
        return cls(
            id=job.get("submission_id") or job["job_id"],
            status=job["status"],
            # The rest repeats the end of the log.
            message=(job.get("message") or "").partition(", last available logs")[0].strip(),
            exit_code=job.get("driver_exit_code"),
            entrypoint=job.get("entrypoint") or "",
            driver_id=job.get("job_id"),
            node_id=job.get("driver_node_id"),
            agent_url=job.get("driver_agent_http_address"),
            started=(job.get("start_time") or 0) / 1000,
            finished=(job.get("end_time") or 0) / 1000,
            metadata=job.get("metadata") or {},
            variables=(job.get("runtime_env") or {}).get("env_vars") or {},
        )

    @property
    def ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")

    @property
    def failed(self) -> bool:
        return self.status == "FAILED"

    @property
    def exit_status(self) -> int:
        """The exit status of an ended job, as a shell would report it."""
        return 0 if self.status == "SUCCEEDED" else processes.shell_status(self.exit_code or 1)


class Cluster:
    def __init__(self, address: str | None = None) -> None:
        """`address` is the head's HOST[:PORT] or the dashboard's URL. Default: RAY_ADDRESS, else this machine."""
        address = address or os.environ.get("RAY_ADDRESS") or "auto"
        self._session = requests.Session()
        self._session.trust_env = False  # An HTTP proxy would see the token, and rarely reaches a node.
        self._head = None if address.startswith(("http://", "https://")) else Head(address)
        if self._head:
            self.address, self.token, self.url = self._head.address, self._head.token, _dashboard_url(self._head)
        else:
            if "@" in urlsplit(address).netloc:
                raise UsageError("a cluster's address must not hold a user name or password. Use RAY_AUTH_TOKEN.")
            self.address = self.url = address.rstrip("/")
            self.token = None if auth.auth_is_off() else auth.find_token()
        try:
            self._ray_version = self._version()
        except Refused as refusal:
            self.token = None  # A cluster with auth switched off refuses any token.
            try:
                self._ray_version = self._version()
            except Refused:
                raise refusal from None
        ips = {node.ip for node in self._head.nodes()} if self._head else set()
        host = self._head.host if self._head else ""
        # On a local cluster, jobs share our files and our Python. A tunnel also has a local address, but no raylet.
        self.is_local = bool(ips) and all(map(_is_this_machine, [host, *ips])) and processes.has_ray_node()
        # The connection is direct if the nodes' own IP addresses can be used from here, with no tunnel in between.
        named = {ip for ip in network.resolve(host) if not network.is_loopback(ip)} if ips else set()
        self.is_direct = self.is_local or not ips.isdisjoint(named)

    def _version(self) -> str:
        try:
            return str(self._request("GET", "/api/version")["ray_version"])
        except (TypeError, KeyError):
            raise RelaxError(f"what answers at {self.url} is not a Ray dashboard.") from None

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def _request(self, method: str, path: str) -> Any:
        """Returns the response's JSON, or None for a 404."""
        try:
            response = self._session.request(method, self.url + path, headers=self._headers, timeout=(10, 60))
            if response.status_code in (401, 403):
                raise head.auth_error(self.address, self.token)
            if response.status_code >= 500:
                raise Unreachable(f"the Ray dashboard at {self.url} is failing: {_last_line(response.text)}")
            if not response.ok and response.status_code != 404:
                raise RelaxError(f"the Ray dashboard at {self.url} refused: {_last_line(response.text)}")
            return response.json() if response.ok else None
        except requests.RequestException:
            raise Unreachable(f"no Ray dashboard answers at {self.url}.") from None

    def download(
        self, url: str, query: dict[str, str] | None = None, headers: dict[str, str] | None = None
    ) -> requests.Response:
        """Starts a GET to one of the cluster's servers. The caller closes the response."""
        headers = self._headers | (headers or {})
        return self._session.get(url, params=query, headers=headers, stream=True, timeout=(5, 60))

    def check_versions(self) -> None:
        if self._head:
            self._head.check_versions()
        else:
            head.check_versions(self.address, self._ray_version, None)

    def nodes(self) -> list[Node]:
        """The live nodes."""
        if self._head:
            return self._head.nodes()
        return [
            Node(node["node_ip"], node["node_name"], node["is_head_node"], total.get("CPU", 0), total.get("GPU", 0))
            for node in self._request("GET", "/api/v0/nodes?limit=10000")["data"]["result"]["result"]
            if node["state"] == "ALIVE"
            for total in [node["resources_total"]]
        ]

    def jobs(self) -> list[JobState]:
        """Every tenant's jobs, oldest first."""
        return sorted(map(JobState.from_json, self._request("GET", "/api/jobs/")), key=lambda job: job.started)

    def job(self, job_id: str) -> JobState:
        found = self._request("GET", f"/api/jobs/{quote(job_id, safe='')}") if job_id.strip(".") else None
        if found is None:
            raise UsageError(f"the cluster at {self.address} has no job {job_id!r}. `relax status` lists its jobs.")
        return JobState.from_json(found)

    def submit(self, job_id: str, entrypoint: str, runtime_env: dict[str, Any], metadata: dict[str, str]) -> None:
        """Uploads the folders that `runtime_env` names, and starts the job."""
        from ray.job_submission import JobSubmissionClient

        for noisy in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
            logging.getLogger(noisy).setLevel(logging.WARNING)
        # The address variables would override the address that we give.
        with processes.variables(self.variables() | {"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):
            auth.reload_ray_auth()
            try:
                JobSubmissionClient(self.url).submit_job(
                    entrypoint=entrypoint, submission_id=job_id, runtime_env=runtime_env, metadata=metadata
                )
            except (ValueError, TypeError) as error:
                raise UsageError(f"Ray does not accept the job's runtime env: {error}") from None
            except (OSError, RuntimeError) as error:
                raise RelaxError(f"the cluster at {self.address} did not take the job: {_last_line(error)}") from None

    def variables(self) -> dict[str, str]:
        """The environment variables that Ray's own commands need, besides the token, to reach this cluster."""
        hosts = [urlsplit(self.url).hostname or "", *([self._head.host] if self._head else [])]
        return {
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token" if self.token else "disabled",
            **without_proxy([*hosts, *(node.ip for node in self.nodes())]),
        }

    def wait(self, job_id: str, seconds: float) -> JobState:
        """The job's state once it has ended, or after `seconds`."""
        deadline = time.monotonic() + seconds
        while not (state := self.job(job_id)).ended and time.monotonic() < deadline:
            time.sleep(0.25)
        return state

    def stop(self, job_id: str) -> JobState:
        """Stops the job, unless it has ended, and returns once it has."""
        if not (state := self.job(job_id)).ended:
            self._request("POST", f"/api/jobs/{quote(job_id, safe='')}/stop")
        grace = state.variables.get(GRACE_VARIABLE, "")
        seconds = 60 + (int(grace) if grace.isdecimal() else 0)
        if not (state := self.wait(job_id, seconds)).ended:
            raise RelaxError(f"job {job_id} is still {state.status} {seconds} s after it was told to stop.")
        return state

    def delete(self, job_id: str) -> None:
        """Deletes an ended job from the cluster's list of jobs."""
        self._request("DELETE", f"/api/jobs/{quote(job_id, safe='')}")


def _last_line(text: object) -> str:
    return str(text).strip(" .\n").rpartition("\n")[2][:500]


def _is_this_machine(host: str) -> bool:
    return network.is_loopback(host) or not network.own_addresses().isdisjoint(network.resolve(host))


def _dashboard_url(cluster: Head) -> str:
    if not (advertised := cluster.dashboard()):
        raise RelaxError(f"the cluster at {cluster.address} runs no dashboard, which is what takes jobs.")
    host, port = network.split_address(advertised)
    # Try the host that reached the head first. It may be a tunnel or a service in front of an unreachable address.
    usable = _is_this_machine(cluster.host) or not network.is_loopback(host)
    for candidate in [cluster.host, host] if usable else [cluster.host]:
        if network.is_listening(candidate, port):
            return f"http://{network.join_address(candidate, port)}"
    raise Unreachable(
        f"the head at {cluster.address} answers, but its dashboard, on {advertised}, cannot be reached from here. "
        "Start the head with --dashboard-host 0.0.0.0, or give the URL of a tunnel to it as the address."
    )
