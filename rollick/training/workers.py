"""A run's workers: which are ready, which are on their way, and when to stop replacing them."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from policies.errors import RunError
from rollick.runtime import Future, Handle, Lost, Runtime

# How many workers of one index may be lost while no worker delivers a rollout. The first limit
# holds until the run's first rollout, and the second after it.
MOST_LOSSES_AT_FIRST = 2
MOST_LOSSES = 5

log = logging.getLogger("rollick")


@dataclass(eq=False)
class WorkerHandle:
    """A worker's actor. `generation` counts the earlier workers that had this `index`."""

    index: int
    generation: int
    handle: Handle


class WorkerPool:
    def __init__(self, runtime: Runtime, recipe: Callable[[int, int], Callable[[], Any]]) -> None:
        """`recipe(index, generation)` gives what makes a worker for the run as it is now."""
        self.runtime, self._recipe = runtime, recipe
        self.ready: list[WorkerHandle] = []
        self.starting: dict[Future, WorkerHandle] = {}
        self.replaced = 0
        self._losses: dict[int, int] = {}
        self._delivered: WorkerHandle | None = None  # the one that did so last
        for index in range(runtime.workers):
            self._start(index, 0)

    def _start(self, index: int, generation: int) -> None:
        handle, built = self.runtime.start("worker", self._recipe(index, generation))
        self.starting[built] = WorkerHandle(index, generation, handle)

    def admit(self, built: Future) -> None:
        worker = self.starting.pop(built)
        try:
            self.runtime.get(built)
        except Lost as error:
            self._replace(worker, error)
            return
        self.ready = sorted([*self.ready, worker], key=lambda one: one.index)
        if self._delivered and not worker.generation:
            log.info("%d of %d workers are in use.", len(self.ready), self.runtime.workers)

    def tell(self, method: str, *args: Any) -> None:
        """Calls every worker, also those that are starting, and waits for none."""
        for worker in (*self.ready, *self.starting.values()):
            self.runtime.call(worker.handle, "call_deferred", method, *args)

    def answers(self, futures: list[Future]) -> list[Any]:
        """A worker that is lost gives none, and is replaced at its next rollout."""
        answers = []
        for future in futures:
            with suppress(Lost):
                answers.append(self.runtime.get(future))
        return answers

    def note_delivery(self, worker: WorkerHandle) -> None:
        self._losses.clear()
        self._delivered = worker

    @property
    def to_wait_for(self) -> Handle | None:
        """The worker for a job that holds training up. A slow one is rarely the last to deliver."""
        if self._delivered in self.ready:
            return self._delivered.handle
        return self.ready[-1].handle if self.ready else None

    def lose(self, worker: WorkerHandle, error: Lost) -> None:
        if worker in self.ready:
            self.ready.remove(worker)
            self._replace(worker, error)

    def _replace(self, worker: WorkerHandle, error: Lost) -> None:
        self.runtime.stop(worker.handle)
        losses = self._losses[worker.index] = self._losses.get(worker.index, 0) + 1
        if losses >= (MOST_LOSSES if self._delivered else MOST_LOSSES_AT_FIRST):
            raise RunError(
                f"Worker {worker.index} was lost {losses} times with no step delivered. The "
                "environment may be ending the process, running out of memory, or hanging for "
                "`step_timeout_s`, in which case its traceback is above. Try it with `workers` 0. "
                f"The last loss: {error}"
            )
        log.warning("Worker %d was lost, and is being replaced. %s", worker.index, error)
        self.replaced += 1
        self._start(worker.index, worker.generation + 1)
