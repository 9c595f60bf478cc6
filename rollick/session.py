"""The driver's side of a run: it starts the actors, counts, reports and saves."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rollick.checkpoints import Checkpoint
from rollick.plan import Plan
from rollick.run_folder import RunFolder
from rollick.runtime import Future, Handle, Runtime
from rollick.tally import Tally
from rollout.episodes import Receipt

REPORT_EVERY_S = 1.0
POLL_S = 0.2

Listener = Callable[[Mapping[str, Any]], object]

log = logging.getLogger("rollick")


class Session:
    """`listener` hears every line of metrics, and ends the run by returning True."""

    def __init__(
        self, plan: Plan, runtime: Runtime, folder: RunFolder, checkpoint: Checkpoint | None
    ) -> None:
        self.plan, self.runtime, self.folder = plan, runtime, folder
        self.recipe, settings, source = plan.recipe(), plan.settings, plan.source
        state = checkpoint.learner if checkpoint else None
        start = state["steps"] if state else 0
        self.learner = runtime.start("learner", partial(self.recipe.learner, state))
        self.workers = [
            runtime.start("worker", partial(self.recipe.worker, source.name, source, index, start))
            for index in range(max(settings.workers, 1))
        ]
        runtime.await_started()
        if state and (notice := runtime.get(runtime.call(self.learner, "notice"))):
            log.warning("%s", notice)
        self.weights = runtime.call(self.learner, "weights")
        self.tally = Tally(checkpoint)
        self.metrics: dict[str, Any] = {}
        self.interrupted = threading.Event()
        self.listener: Listener = lambda _: None
        self._dismissed = False
        self._learning: deque[tuple[Future, Future]] = deque()
        self._saved_at, self._saved_steps = time.monotonic(), start

    @property
    def backlog(self) -> int:
        """Batches that the learner has not finished."""
        return len(self._learning)

    @property
    def unsaved(self) -> bool:
        return bool(self.tally.sent > self._saved_steps)

    @property
    def stopping(self) -> bool:
        settings, tally = self.plan.settings, self.tally
        done = tally.sent >= settings.steps or (
            self.unsaved and tally.reached(settings.stop_return)
        )
        return done or self._dismissed or self.interrupted.is_set()

    def collect(self, worker: Handle, weights: Future) -> tuple[Future, Future]:
        return self.runtime.call_pair(worker, "collect", weights)

    def learn(self, delivered: Sequence[tuple[Future, Receipt]]) -> Future:
        """Hands shipments to the learner, and returns the future of the weights after them."""
        before = self.tally.sent
        shipments = [shipment for shipment, _ in delivered]
        weights, report = self.runtime.call_pair(self.learner, "learn", *shipments)
        self._learning.append((weights, report))
        for _, receipt in delivered:
            self.tally.add_receipt(receipt)
        settings = self.plan.settings
        every = settings.checkpoint_every_steps
        due = time.monotonic() - self._saved_at >= settings.checkpoint_every_s
        if not self.stopping and (due or (every and self.tally.sent // every > before // every)):
            self.save()
        return weights

    def wait(self, futures: Sequence[Future], timeout: float = POLL_S) -> Future | None:
        """One of `futures` that is done, or None. Meanwhile it hears the learner and reports."""
        report = [self._learning[0][1]] if self._learning else []
        done = self.runtime.wait([*report, *futures], timeout) if report or futures else None
        if report and done == report[0]:
            self._hear_learner()
            done = None
        if self.tally.since_line_s >= REPORT_EVERY_S and (self.metrics or self.unsaved):
            self._report()
            self._tell()
        return done

    def save(self) -> None:
        """Lets the learner finish, writes a line of metrics, and saves exactly that state."""
        while self._learning:
            self._hear_learner()
        calls = [self.runtime.call(self.learner, method) for method in ("statistics", "state")]
        statistics, state = map(self.runtime.get, calls)
        self.tally.statistics |= statistics
        self._report()
        described = self.plan.stored_settings(), self.plan.world, self.recipe.design
        self.folder.save(Checkpoint(*described, state, self.tally.state()))
        self._saved_at, self._saved_steps = time.monotonic(), self.tally.sent
        self._tell()

    def _hear_learner(self) -> None:
        weights, report = self._learning.popleft()
        self.tally.add_report(self.runtime.get(report))
        self.weights = weights

    def _report(self) -> None:
        self.metrics = self.tally.line(self.plan.settings.workers)
        self.folder.report(self.metrics)

    def _tell(self) -> None:
        answer = self.listener(dict(self.metrics))
        self._dismissed |= bool(answer)
