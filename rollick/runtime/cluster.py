"""Finds the Ray to use, or starts one that nothing outside this machine can reach or hear."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import ray

from policies.errors import UsageError
from rollick.runtime import private
from rollick.runtime.head_start import LOCAL_ENVIRONMENT, server
from rollick.runtime.head_start import OWN_RAY as OWN_RAY
from rollick.system.fork_client import outlive_parent
from rollick.system.fork_server import CLIENT

log = logging.getLogger("rollick")

CONSTANTS = "ray._private.ray_constants"
NODE = "ray._private.node.Node"
POPEN = "ray._private.services.ConsolePopen"
PYTHON_COMMAND = "ray._private.services._build_python_executable_command_memory_profileable"
START_RAYLET = "ray._private.services.start_raylet"
AGENTS = "DASHBOARD_AGENT", "RUNTIME_ENV_AGENT"
# -1 says that there is none. The last must be a port, and is called only for a runtime environment.
AGENT_PORTS = {"METRICS_AGENT": -1, "METRICS_EXPORT": -1, "DASHBOARD_AGENT_LISTEN": -1}
AGENT_PORTS |= {"RUNTIME_ENV_AGENT": 1}
# A fork starts at once, and `ray.init` would wait for prestarted ones until the imports are done.
NO_PRESTART = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
WAIT_FOR_EVER = "while True: __import__('time').sleep(3600)"


def hide_gpus_of_others() -> None:
    """Ray leaves every GPU visible to an actor that it gave none. Call it before CUDA starts."""
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def leave_ending_to_ray() -> None:
    """An actor that is still connecting would wait a minute for a Ray that is gone, so local mode
    has it killed. Once it runs, Ray notices that itself, and ends the actor's children too.
    """
    if OWN_RAY in os.environ:
        outlive_parent()


def running_cluster() -> str | None:
    """The address of a cluster to join, if there is one. Starts nothing."""
    if address := os.environ.get("RAY_ADDRESS"):
        return address
    # `ray start` writes the address to a file, and a crash leaves that behind.
    address = private.find("ray._private.utils.read_ray_address")()
    find_running = private.find("ray._private.services.find_gcs_addresses")
    return address if address and address in find_running() else None


@contextmanager
def connected(address: str | None, actors: int) -> Iterator[None]:
    if ray.is_initialized():
        log.info("Using the Ray that this program started.")
        yield
        return
    address = address or running_cluster() or "local"
    with ExitStack() as stack:
        if address == "local":
            _start_local(stack, actors)
        else:
            server.stop()
            log.info("Joining the Ray cluster at %s.", address)
            try:
                ray.init(address=address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise UsageError(
                    f"Cannot join Ray at {address}: {error} Set `address` to local to train here."
                ) from None
            stack.callback(ray.shutdown)
        yield


def _start_local(stack: ExitStack, actors: int) -> None:
    """Every guard is in place before Ray starts, so a name that has moved starts nothing."""
    stack.enter_context(environment(LOCAL_ENVIRONMENT))
    if server.is_running:
        server.start()  # again, if the user's code has set variables
    for name, replacement in _guards().items():
        stack.enter_context(private.replaced(name, replacement))
    log.info("Starting Ray on this machine, on loopback only.")
    stack.callback(ray.shutdown)
    # Without the fork server, Ray starts one process ahead for each CPU, and so for each actor.
    ray.init("local", num_cpus=actors, include_dashboard=False, logging_level=logging.ERROR)


def _guards() -> dict[str, Any]:
    """What replaces each of Ray's private names while a local Ray runs."""
    guards = {
        # `import ray` has read LOCAL_ENVIRONMENT's variables already, so they reach only children.
        f"{CONSTANTS}.ENABLE_RAY_CLUSTER": False,
        f"{CONSTANTS}.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
        # The API server starts even without the dashboard, and asks the cloud metadata addresses
        # where it runs. The monitor is the autoscaler. Actors need neither.
        f"{NODE}.start_api_server": lambda *args, **kwargs: None,
        f"{NODE}.start_monitor": lambda *args, **kwargs: None,
        # The raylet insists on two agents, for the dashboard and for runtime environments. We use
        # neither, they slow the start, and they outlive a killed driver by a minute.
        PYTHON_COMMAND: _command_without_agents(),
        START_RAYLET: _start_raylet_without_agents(),
        # To choose an option of one agent, this would import all of the dashboard's libraries.
        "ray._private.utils.get_dashboard_dependency_error": lambda: None,
    }
    if sys.platform == "linux":  # elsewhere, Ray ends its processes through our process group
        # A closing terminal and `timeout` signal the whole group, and the learner must live to
        # be saved. Ray's processes still end with their parent.
        guards[POPEN] = partial(private.find(POPEN), start_new_session=True)
    return guards


def _command_without_agents() -> Callable[..., Any]:
    """In place of each agent, runs a Python that only waits for the raylet's pipe to close.

    On Windows there is no such pipe, and Ray's job object ends the process.
    """
    wait = WAIT_FOR_EVER if sys.platform == "win32" else "open(0).read()"
    command = private.find(PYTHON_COMMAND)
    agents = [private.find(f"{CONSTANTS}.PROCESS_TYPE_{agent}") for agent in AGENTS]
    return lambda kind, *args, **kwargs: (
        [sys.executable, "-I", "-S", "-c", wait]
        if kind in agents
        else command(kind, *args, **kwargs)
    )


def _start_raylet_without_agents() -> Callable[..., Any]:
    """Writes the files of the agents' ports, which the raylet waits for.

    On Linux the raylet starts its workers through the fork server's client.
    """
    start, persist_port = private.find(START_RAYLET), private.find("ray._raylet.persist_port")
    ports = {private.find(f"ray._raylet.{k}_PORT_NAME"): port for k, port in AGENT_PORTS.items()}
    signature = inspect.signature(start)
    if not {"session_dir", "node_id", "worker_path"} <= signature.parameters.keys():
        raise private.moved(f"{START_RAYLET}(session_dir, node_id, worker_path)")

    def start_raylet(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        for name, port in ports.items():
            persist_port(given["session_dir"], given["node_id"], name, port)
        if sys.platform != "linux":
            return start(*args, **kwargs)
        script, given["worker_path"] = given["worker_path"], CLIENT
        variables = server.client_variables(script) | (NO_PRESTART if server.is_running else {})
        with environment(variables):
            return start(*call.args, **call.kwargs)

    return start_raylet


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets `variables`. Afterwards it removes them, and whatever Ray has set."""
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
