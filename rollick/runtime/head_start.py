"""Imports torch and Ray once for all actors of local mode, while the driver is still starting.

The actors are forks of that process, and share its memory. This file does not import Ray.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rollick.system.fork_server import ForkServer
from rollick.system.process import let_threads_sleep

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
# What every actor imports. None of it may start a thread or use a GPU.
ACTOR_MODULES = (
    "torch",
    "rollick.runtime.host",
    "rollick.training.learner_builder",
    "rollout.worker",
)

# Ray gives its actors one thread, unless the user has said otherwise.
server = ForkServer(ACTOR_MODULES, LOCAL_ENVIRONMENT, defaults={"OMP_NUM_THREADS": "1"})


@contextmanager
def importing_for_actors(has_workers: bool, address: str | None = None) -> Iterator[None]:
    """Runs `server` if the run may start a Ray of its own. Whoever learns otherwise stops it."""
    joins = (address or os.environ.get("RAY_ADDRESS") or "local") != "local"
    has_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if has_ray:  # and `server` may be another run's
        yield
        return
    try:
        if has_workers and not joins and sys.platform == "linux":
            let_threads_sleep()
            server.start()
        else:
            server.stop()
        yield
    finally:
        server.stop()
