"""The workers and the learner as Ray actors."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from policies.errors import RunError, UsageError
from rollick.recipe import cores
from rollick.runtime import Role
from rollick.runtime.cluster import connected
from rollick.runtime.host import Host

CLOSE_TIMEOUT_S = 5.0
PLACEMENT_TIMEOUT_S = 120.0
NOTICE_EVERY_S = 15.0

log = logging.getLogger("rollick")


class Actors:
    def __init__(self, workers: int, device: str) -> None:
        resources = ray.cluster_resources()
        if device == "cuda" and not resources.get("GPU"):
            raise UsageError("`device` is cuda, but Ray finds no GPU. Set it to auto or cpu.")
        cpus = 1.0
        if sum(node["Alive"] for node in ray.nodes()) == 1:  # one machine is simply shared
            cpus = min(int(100 * ray.available_resources().get("CPU", 0) / workers) / 100, 1) or 1
            if workers > cores():
                log.warning("%d workers share %d cores; fewer may be faster.", workers, cores())
        # A learner that asked for a CPU could leave the last worker waiting for ever.
        gpus = int(device != "cpu" and bool(resources.get("GPU")))
        self._needs: dict[str, dict[str, float]] = {
            "worker": {"num_cpus": cpus},
            "learner": {"num_cpus": 0, "num_gpus": gpus},
        }
        self._asked = f"{workers * cpus:g} CPUs and {gpus} GPUs"
        self._host = ray.remote(enable_task_events=False)(Host)  # they cost on every call
        self._actors: list[tuple[Role, Any]] = []
        self._placed: list[Any] = []
        self._built: list[Any] = []

    def start(self, role: Role, build: Callable[[], Any]) -> Any:
        try:
            packed = cloudpickle.dumps(build)
        except Exception as error:
            raise UsageError(
                f"The environment cannot be sent to workers: {error}. Create what it needs inside "
                "the callable that makes it, or train with `workers` 0."
            ) from None
        paths = [os.path.abspath(path) for path in sys.path]
        actor = self._host.options(**self._needs[role]).remote(role, paths)
        self._actors.append((role, actor))
        self._placed.append(actor.__ray_ready__.remote())
        self._built.append(actor.build.remote(packed))
        return actor

    def await_started(self) -> None:
        deadline, count = time.monotonic() + PLACEMENT_TIMEOUT_S, len(self._placed)
        while ray.wait(self._placed, num_returns=count, timeout=NOTICE_EVERY_S)[1]:
            has = ray.cluster_resources()
            state = (
                f"The run asks for {self._asked}, and the cluster has {has.get('CPU', 0):g} CPUs "
                f"and {has.get('GPU', 0):g} GPUs in all."
            )
            if time.monotonic() > deadline:
                raise UsageError(f"{state} They did not come free. Lower `workers`.")
            log.info("Waiting for actors to start. %s", state)
        for future in self._built:
            self.get(future)

    def call(self, handle: Any, method: str, *args: Any) -> Any:
        return handle.call.remote(method, *args)

    def call_pair(self, handle: Any, method: str, *args: Any) -> tuple[Any, Any]:
        large, small = handle.call_pair.remote(method, *args)
        return large, small

    def wait(self, futures: Sequence[Any], timeout: float) -> Any:
        ready, _ = ray.wait(list(futures), timeout=timeout, fetch_local=False)
        return ready[0] if ready else None

    def get(self, future: Any) -> Any:
        try:
            return ray.get(future)
        except RayTaskError as error:
            cause: BaseException = error
            while isinstance(cause, RayTaskError):
                cause = cause.cause
            if isinstance(cause, UsageError | RunError):
                raise cause from None
            raise RunError(f"An actor failed:\n{error}") from None
        except RayError as error:
            raise RunError(f"A worker or the learner was lost: {error}") from None

    def close(self) -> None:
        closing = [self.call(actor, "close") for role, actor in self._actors if role == "worker"]
        with suppress(RayError):
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT_S)
        for _, actor in self._actors:
            ray.kill(actor)


@contextmanager
def open_actors(workers: int, address: str | None, device: str) -> Iterator[Actors]:
    with connected(address, workers + 1):
        actors = Actors(workers, device)
        try:
            yield actors
        finally:
            actors.close()
