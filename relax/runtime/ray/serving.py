"""Deploys a run's Serve app, calls it, and removes it and no other."""

import asyncio
import contextlib
import logging
import socket
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from relax.jobs.ownership import owned_name, owner_environment
from relax.runtime.ray.actors import free_port
from relax.runtime.ray.failures import explain
from relax.runtime.ray.router import Router

logger = logging.getLogger(__name__)

DEFAULT_PORT = 8000
QUIET = {"log_level": "ERROR", "enable_access_log": False}
CONTROLLER_VARIABLES = {
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller warns of its own use of a deprecated call.
    # By default it kills a proxy that takes 15 s to start, as one does while several ranks import torch on few cores.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
}


def _start_serve(private: bool) -> None:
    """Serve belongs to the whole cluster, so one that is already running keeps its options."""
    try:
        ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    except ValueError:
        with socket.socket() as probe:
            usual = not private and probe.connect_ex(("127.0.0.1", DEFAULT_PORT)) != 0
        with contextlib.suppress(TimeoutError):  # Only the proxy is late, and deploying waits for it again.
            serve.start(
                http_options={"host": "127.0.0.1", "port": DEFAULT_PORT if usual else free_port()},
                logging_config=QUIET,
                controller_options={"runtime_env": {"env_vars": CONTROLLER_VARIABLES}},
            )


class ServeApp:
    def __init__(self, private: bool) -> None:
        self._private, self._name = private, owned_name("rollout")
        self._handle: Any = None
        self.url = ""

    def deploy(self, controller_url: str) -> None:
        """Blocks until the router answers."""
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        _start_serve(self._private)
        # On the controller's node, it reaches the controller over loopback and cannot be lost with another node.
        here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        actor = {"num_cpus": 0, "resources": here, "runtime_env": {"env_vars": owner_environment()}}
        deployment = serve.deployment(
            ray_actor_options=actor,
            max_ongoing_requests=100_000,
            health_check_period_s=2,
            health_check_timeout_s=120,
            graceful_shutdown_timeout_s=1,
            graceful_shutdown_wait_loop_s=0.05,
        )
        target = serve.RunTarget(deployment(Router).bind(controller_url), self._name, f"/{self._name}", QUIET)
        (self._handle,) = serve.run_many([target])
        self.url = f"http://127.0.0.1:{serve.context._get_global_client().http_config.port}/{self._name}"

    async def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the router. Raises RayError if it dies meanwhile; Serve then starts another."""
        response = getattr(self._handle, method).remote(*arguments)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except RayServeException as error:
            raise RayError(str(error)) from None

    def remove(self) -> None:
        if self._private:  # The whole cluster is about to go, which is faster.
            return
        try:
            serve.delete(self._name)
        except (RayError, RayServeException, TimeoutError) as error:
            logger.warning("The Serve app %s is left for `relax cleanup`: %s", self._name, explain(error))
