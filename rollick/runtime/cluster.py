"""Finds the Ray to use, or starts one that nothing outside this machine can reach or hear."""

import inspect
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.utils import read_ray_address
from ray._raylet import persist_port  # type: ignore[attr-defined]

from policies.errors import UsageError

log = logging.getLogger("rollick")

# Set in the actors of a Ray that Rollick started, which no other job shares.
OWN_RAY = "ROLLICK_OWN_RAY"
LOCAL_ENVIRONMENT = {
    OWN_RAY: "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds 127.0.0.1, on Linux too
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` would upload the current folder
    "RAY_worker_niceness": "0",  # by default actors give way to every other program
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
}
AGENTS = ray_constants.PROCESS_TYPE_DASHBOARD_AGENT, ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT
# -1 says that there is none. The last must be a port, and is called only for a runtime environment.
AGENT_PORTS = {"METRICS_AGENT": -1, "METRICS_EXPORT": -1, "DASHBOARD_AGENT_LISTEN": -1}
AGENT_PORTS |= {"RUNTIME_ENV_AGENT": 1}


def running_cluster() -> str | None:
    """The address of a cluster to join, if there is one. Starts nothing."""
    if address := os.environ.get("RAY_ADDRESS"):
        return address
    address = read_ray_address()  # `ray start` writes it, and a crash leaves it behind
    return address if address and address in services.find_gcs_addresses() else None


@contextmanager
def connected(address: str | None, actors: int) -> Iterator[None]:
    if ray.is_initialized():
        log.info("Using the Ray that this program started.")
        yield
        return
    address = address or running_cluster() or "local"
    with ExitStack() as stack:
        if address == "local":
            log.info("Starting Ray on this machine, on loopback only.")
            _start_local(stack, actors)
        else:
            log.info("Joining the Ray cluster at %s.", address)
            try:
                ray.init(address=address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise UsageError(
                    f"Cannot join Ray at {address}: {error} Set `address` to local to train here."
                ) from None
            stack.callback(ray.shutdown)
        yield


def _without_agents() -> AbstractContextManager[Any]:
    """The raylet insists on two agents, for the dashboard and for runtime environments.

    We use neither, they slow the start, and they outlive a killed driver by a minute. So each is
    `cat`, which ends when the raylet's pipe closes. The raylet waits until their ports are on file.
    """
    command = services._build_python_executable_command_memory_profileable
    start = services.start_raylet

    def start_raylet(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(start).bind(*args, **kwargs).arguments
        for agent, port in AGENT_PORTS.items():
            name = getattr(ray._raylet, f"{agent}_PORT_NAME")
            persist_port(given["session_dir"], given["node_id"], name, port)
        return start(*args, **kwargs)

    return mock.patch.multiple(
        services,
        start_raylet=start_raylet,
        _build_python_executable_command_memory_profileable=lambda kind, *args, **kwargs: (
            ["sh", "-c", "exec cat"] if kind in AGENTS else command(kind, *args, **kwargs)
        ),
    )


def _start_local(stack: ExitStack, actors: int) -> None:
    stack.enter_context(mock.patch.dict(os.environ, LOCAL_ENVIRONMENT))
    # `import ray` has read the same variables already, so they reach only its child processes.
    off: dict[str, Any] = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    stack.enter_context(mock.patch.multiple(ray_constants, **off))
    stack.enter_context(_without_agents())
    if sys.platform == "linux":  # elsewhere, Ray ends its processes through our process group
        # A closing terminal and `timeout` signal the whole group, and the learner must live to
        # be saved. Ray's processes still end with their parent.
        apart = partial(services.ConsolePopen, start_new_session=True)
        stack.enter_context(mock.patch.object(services, "ConsolePopen", apart))
    stack.callback(ray.shutdown)
    # The API server starts even without the dashboard, and asks the cloud metadata addresses where
    # it runs. The monitor is the autoscaler. Actors need neither.
    with mock.patch.multiple(Node, start_api_server=mock.DEFAULT, start_monitor=mock.DEFAULT):
        # Ray starts one process ahead for each CPU, so every actor finds its own waiting.
        ray.init("local", num_cpus=actors, include_dashboard=False, logging_level=logging.ERROR)
