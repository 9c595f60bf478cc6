"""The workers and the learner as Ray actors."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayError, RayTaskError

from policies.errors import RunError, UsageError
from rollick.code import shipping
from rollick.config.schema import Settings
from rollick.runtime import Lost, Role
from rollick.runtime.cluster import connected
from rollick.runtime.host import Evaluator, Learner, Worker, lacks_module
from rollick.runtime.packing import packed, unpacked
from rollick.runtime.placement import Placement, local_workers

CLOSE_TIMEOUT_S = 5.0
NO_MODULE_FOR_ACTOR = r"ip=([^,]+),.*ModuleNotFoundError: No module named '(.*?)'"


class Actors:
    def __init__(self, placement: Placement, bundle: shipping.Bundle) -> None:
        self.workers, self.needed, self._placement = placement.workers, placement.needed, placement
        remote = ray.remote(enable_task_events=False)  # they cost on every call
        self._hosts = {host.role: remote(host) for host in (Worker, Evaluator, Learner)}
        self._code = ray.put(bundle)
        # By actor, its role and a future that is done once it has a process.
        self._actors: dict[Any, tuple[Role, Any]] = {}

    def start(self, role: Role, build: Callable[[], Any]) -> tuple[Any, Any]:
        try:
            recipe = cloudpickle.dumps(build)
        except Exception as error:
            raise UsageError(
                f"What the {role} needs cannot be sent to it: {error}. Create that inside the "
                "callable or class that uses it, or train with `workers` 0."
            ) from None
        args = [self._placement.learners] if role == "learner" else []
        actor = self._hosts[role].options(**self._placement.options(role)).remote(*args)
        self._actors[actor] = role, actor.__ray_ready__.remote()
        return actor, actor.build.remote(self._code, recipe)

    def stop(self, handle: Any) -> None:
        del self._actors[handle]
        ray.kill(handle)

    def explain_wait(self, waited_s: float, begun: bool) -> None:
        roles = [role for role, _ in self._placed()]
        self._placement.explain_wait(waited_s, begun, roles.count("worker"), roles.count("learner"))

    def _placed(self) -> list[tuple[Role, Any]]:
        futures = [future for _, future in self._actors.values()]
        done = ray.wait(futures, num_returns=len(futures), timeout=0)[0] if futures else []
        return [(role, actor) for actor, (role, future) in self._actors.items() if future in done]

    def call(self, handle: Any, method: str, *args: Any) -> Any:
        return handle.call.remote(method, *args)

    def call_pair(self, handle: Any, method: str, *args: Any) -> tuple[Any, Any]:
        given = [arg if isinstance(arg, ray.ObjectRef) else packed(arg) for arg in args]
        large, small = handle.call_pair.remote(method, *given)
        return large, small

    def announce(self, learner: Any, rollout: Any) -> None:
        if self._placement.gpus:
            learner.expect.remote([rollout])  # inside a list, it does not wait for the value

    def wait(self, futures: Sequence[Any], timeout: float) -> Any:
        ready, _ = ray.wait(list(futures), timeout=timeout, fetch_local=False)
        return ready[0] if ready else None

    def get(self, future: Any) -> Any:
        try:
            return unpacked(ray.get(future))
        except RayTaskError as error:
            cause: BaseException = error
            while isinstance(cause, RayTaskError):
                cause = cause.cause
            if isinstance(cause, UsageError | RunError):
                raise cause from None
            if isinstance(cause, RayError):  # an argument came from an actor or node that is gone
                raise Lost(_gist(cause), actor_died=False) from None
            raise RunError(f"An actor failed:\n{error}") from None
        except RayError as error:
            # An actor's class could not be loaded, so none of our code has run on that node.
            if found := re.search(NO_MODULE_FOR_ACTOR, str(error), re.DOTALL):
                raise lacks_module("Ray", found[1], found[2]) from None
            actor_died = isinstance(error, RayActorError | ray.exceptions.OutOfMemoryError)
            raise Lost(_gist(error), actor_died) from None

    def close(self) -> None:
        """A worker that is still busy after `CLOSE_TIMEOUT_S` ends without closing."""
        closing = [self.call(actor, "close") for role, actor in self._placed() if role == "worker"]
        try:
            with suppress(RayError):
                done, _ = ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT_S)
                for future in done:
                    with suppress(Lost):
                        self.get(future)
        finally:
            for actor in list(self._actors):
                self.stop(actor)


def _gist(error: BaseException) -> str:
    """The first and last lines of Ray's message. The lines between them hold only ids."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(dict.fromkeys([lines[0], lines[-1].strip().partition(" Worker exit")[0]]))[:400]


@contextmanager
def open_actors(settings: Settings, default_workers: bool) -> Iterator[Actors]:
    # Where two nodes share a disk, joining them replaces a job's folder, and this would then fail.
    bundle = shipping.bundle(settings.env_files)
    with connected(settings.address, local_workers(settings) + settings.learners):
        actors = Actors(Placement(settings, default_workers), bundle)
        try:
            yield actors
        finally:
            actors.close()
