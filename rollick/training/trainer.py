"""The driver's side of a run: it keeps the actors alive, counts, reports and saves."""

import logging
import reprlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from policies.errors import RunError, UsageError
from rollick.runtime import Future, Lost, Runtime
from rollick.store.checkpoints import Checkpoint
from rollick.store.folder import RunFolder
from rollick.training import pipes
from rollick.training.builder import Builder
from rollick.training.endings import CallbackExit, Reason
from rollick.training.interrupts import Interrupts
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan
from rollick.training.summary import summarize
from rollick.training.workers import WorkerHandle, WorkerPool
from rollout.episodes import RolloutStats

REPORT_EVERY_S = 1.0
POLL_S = 0.2
MOST_RECOVERIES_PER_CHECKPOINT = 6

Listener = Callable[[Mapping[str, Any]], object]

log = logging.getLogger("rollick")


class RolloutRequest(NamedTuple):
    """A rollout that a worker has been asked for."""

    worker: WorkerHandle
    rollout: Future
    rollout_stats: Future


class Learning(NamedTuple):
    """A batch that the learner has been given. It has `statistics` if it gets a line of metrics."""

    weights: Future
    report: Future
    statistics: Future | None


class Trainer:
    """Each of `listeners` hears every line of metrics, and ends the run by returning True.

    `reason` is None until the run has reached one of its ordinary ends.
    """

    def __init__(
        self,
        plan: Plan,
        builder: Builder,
        runtime: Runtime,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.plan, self.runtime, self.folder, self.builder = plan, runtime, folder, builder
        self.last_line: dict[str, Any] = {}
        self.interrupts = Interrupts()
        self.reason: Reason | None = None
        self.listeners: list[Listener] = []
        self._dismissed = self._begun = False
        self._recoveries = 0
        self._last_crash = ""
        self._logged: set[str] = set()
        self._learning: deque[Learning] = deque()
        self._start_learner(checkpoint)
        self.worker_pool = WorkerPool(runtime, partial(builder.worker, self.metrics.sent))

    def _start_learner(self, checkpoint: Checkpoint | None) -> None:
        state = checkpoint.learner if checkpoint else None
        build = partial(self.builder.for_learner().learner, self.plan.learner_inputs, state)
        self.learner, self._built = self.runtime.start("learner", build)
        self.metrics = Metrics(checkpoint)
        self.folder.rewind(self.metrics.steps, self.metrics.time_s)
        self._saved_at, self.saved_steps = time.monotonic(), self.metrics.steps

    def run(self, flow: Callable[["Trainer"], None]) -> None:
        """Runs `flow` to its end and saves. After a loss it starts `flow` again."""
        while True:
            try:
                self._meet_learner()
                flow(self)
                if self.unsaved:
                    self.save(judge=self.reason is not None)
                return
            except Lost as error:
                self._recoveries += 1
                if self._recoveries > MOST_RECOVERIES_PER_CHECKPOINT:
                    raise RunError(
                        f"The learner was lost {self._recoveries} times since the last checkpoint. "
                        f"It may be running out of memory. Ray says: {error}"
                    ) from None

    def _meet_learner(self) -> None:
        """Forgets all that is under way, and takes up from where the learner stands."""
        self._learning.clear()
        self.reason = None
        try:
            self._await(lambda: bool(self.runtime.wait([self._built], 0)), self._built)
            self.runtime.get(self._built)
            report = self._ask_learner("standing")
        except Lost as error:
            log.warning("The learner was lost, and goes back to the last checkpoint. %s", error)
            self.runtime.stop(self.learner)
            self._start_learner(self.plan.saved_in(self.folder.path))
            raise
        self._log(report.notices)
        self.weights = self.runtime.call(self.learner, "weights")
        self.metrics.stand_at(report)
        if not self._begun:
            self._await(lambda: len(self.worker_pool.ready) >= self.runtime.needed)
            if waiting := len(self.worker_pool.starting):
                log.info(
                    "Starting with %d workers; %d more are asked for.",
                    len(self.worker_pool.ready),
                    waiting,
                )
            self.metrics.start_clock()
            self._begun = True

    def _await(self, condition: Callable[[], bool], *futures: Future) -> None:
        since = time.monotonic()
        while not condition():
            if self.interrupts.cause:
                raise KeyboardInterrupt
            self.runtime.explain_wait(time.monotonic() - since, self._begun)
            self.wait(futures)

    def workers(self) -> list[WorkerHandle]:
        """Those that are ready. If none is, it waits for one."""
        self._await(lambda: bool(self.worker_pool.ready))
        return self.worker_pool.ready

    @property
    def backlog(self) -> int:
        """Batches that the learner has not finished."""
        return len(self._learning)

    @property
    def unsaved(self) -> bool:
        return bool(self.metrics.sent > self.saved_steps)

    @property
    def stopping(self) -> bool:
        if self.reason is None:
            if self.unsaved and self.metrics.reached(self.plan.settings.stop_return):
                self.reason = "stop_return"
            elif self.metrics.sent >= self.plan.settings.steps:
                self.reason = "steps"
            elif self._dismissed:
                self.reason = "callback"
        # With nobody reading, the run still goes on until there is something to save.
        unread = pipes.closed.is_set() and self.metrics.sent > 0
        return bool(self.reason or self.interrupts.cause or unread)

    def order(self, worker: WorkerHandle, weights: Future) -> RolloutRequest:
        rank = (
            sum(one.index < worker.index for one in self.worker_pool.ready),
            len(self.worker_pool.ready),
        )
        with self.interrupts.abandoning():  # with `workers` 0, the environments step in this call
            order = RolloutRequest(
                worker, *self.runtime.call_pair(worker.handle, "collect", weights, rank)
            )
        self.runtime.announce(self.learner, order.rollout)
        return order

    def receive(self, order: RolloutRequest) -> RolloutStats | None:
        """None if its worker was lost, which is then replaced."""
        try:
            rollout_stats: RolloutStats = self.runtime.get(order.rollout_stats)
        except Lost as error:
            if not error.actor_died:
                raise
            self.worker_pool.lose(order.worker, error)
            return None
        self.worker_pool.note_delivery()
        self._log(rollout_stats.notices)
        self.metrics.env_failures += len(rollout_stats.crashes)
        if rollout_stats.crashes and rollout_stats.crashes[-1] != self._last_crash:
            self._last_crash = rollout_stats.crashes[-1]
            log.warning(
                "An environment was replaced, and its episode dropped. %s", self._last_crash
            )
        return rollout_stats

    def learn(self, delivered: Sequence[tuple[Future, RolloutStats]]) -> Future:
        """Hands rollouts to the learner, and returns the future of the weights after them."""
        before = self.metrics.sent
        rollouts = [rollout for rollout, _ in delivered]
        weights, report = self.runtime.call_pair(self.learner, "learn", *rollouts)
        due = self.metrics.count_batch()
        statistics = self.runtime.call(self.learner, "statistics") if due else None
        self._learning.append(Learning(weights, report, statistics))
        for _, rollout_stats in delivered:
            self.metrics.add_rollout(rollout_stats)
        settings = self.plan.settings
        save, judge = (
            bool(every and self.metrics.sent // every > before // every)
            for every in (settings.checkpoint_every_steps, settings.eval.every_steps)
        )
        if not self.stopping and (save or judge):
            self.save(judge)
        return weights

    def wait(self, futures: Sequence[Future], timeout: float = POLL_S) -> Future | None:
        """One of `futures` that is done, or None.

        Meanwhile it hears the learner, takes in new workers, reports and saves.
        """
        report = [self._learning[0].report] if self._learning else []
        waited = [*report, *self.worker_pool.starting, *futures]
        done = self.runtime.wait(waited, timeout) if waited else None
        line_due = False
        if report and done == report[0]:
            line_due, done = self._hear_learner(), None
        elif done in self.worker_pool.starting:
            self.worker_pool.admit(done)
            done = None
        line_due |= self.metrics.since_line_s >= REPORT_EVERY_S and bool(
            self.last_line or self.unsaved
        )
        save_due = time.monotonic() - self._saved_at >= self.plan.settings.checkpoint_every_s
        # A save writes a line of its own, for the last batch that the learner has.
        line_follows = self.unsaved and (save_due or self.stopping) and not self._learning
        if line_due and not line_follows:
            self._report()
            self._tell()
        if save_due and self.unsaved and not self.stopping:
            self.save()
        return done

    def save(self, judge: bool = False) -> None:
        """Lets the learner finish, writes a line of metrics, and saves exactly that state."""
        while self._learning:
            if self._hear_learner() and self._learning:
                self._report()
                self._tell()
        self.metrics.statistics.pool(self._ask_learner("statistics"))
        state, judged = self._ask_learner("state"), {}
        try:
            if judge and self.plan.settings.eval.every_steps:
                # An evaluation can be long, and the process may not live to see its end.
                self._store(state, best=False)
                judged = self._judge()
        finally:
            self._report_and_store(state, judged)
        self._tell()

    def rescue(self) -> None:
        """After an exception, saves what the learner still has. The listeners are not told."""
        if not self.unsaved:
            return
        while self._learning:
            with suppress(RunError, UsageError):
                self._hear_learner()
        self.metrics.stand_at(self._ask_learner("standing"))
        if not self.unsaved:
            return
        with suppress(RunError, UsageError):  # they may be what the run failed on
            self.metrics.statistics.pool(self._ask_learner("statistics"))
        state = self._ask_learner("state")
        if _holds_nan({name: part for name, part in state.items() if name != "algorithm"}):
            raise RunError("The learner's state holds NaN.")
        self._report_and_store(state, {})

    def _ask_learner(self, method: str) -> Any:
        return self.runtime.get(self.runtime.call(self.learner, method))

    def _report_and_store(self, state: dict[str, Any], judged: Mapping[str, float]) -> None:
        self._report(judged)
        scored = bool(judged or not self.plan.settings.eval.every_steps)
        self._store(state, best=scored and self.metrics.is_best(judged.get("eval_return_mean")))

    def _store(self, state: dict[str, Any], best: bool) -> None:
        self.folder.save(self.plan.checkpoint(state, self.metrics.state()), best)
        self._saved_at, self.saved_steps, self._recoveries = time.monotonic(), self.metrics.sent, 0

    def _judge(self) -> dict[str, float]:
        """Has a worker play with the learner's weights. Its loss leaves them without a score."""
        settings = self.plan.settings
        if not self.worker_pool.ready:
            return {}
        asked = self.weights, settings.eval.episodes, settings.seed, settings.eval.longest
        try:
            with self.interrupts.abandoning():
                played = self.runtime.call(self.worker_pool.ready[-1].handle, "evaluate", *asked)
            while not self.runtime.wait([played], POLL_S):
                if self.interrupts.cause:
                    raise KeyboardInterrupt
            found = summarize(self.plan.env_spec, self.runtime.get(played))
        except Lost as error:
            log.warning("An evaluation was lost with its worker, and is left out. %s", error)
            return {}
        except RunError as error:
            raise RunError(f"An evaluation failed. {error}") from None
        return {f"eval_{name}": x for name, x in found.items() if isinstance(x, float)}

    def _hear_learner(self) -> bool:
        """Takes in the oldest batch's report, and says whether it gets a line of metrics."""
        batch = self._learning.popleft()
        self.metrics.add_report(report := self.runtime.get(batch.report))
        self._log(report.notices)
        self.weights = batch.weights
        if batch.statistics is not None:
            self.metrics.statistics.pool(self.runtime.get(batch.statistics))
        return batch.statistics is not None

    def warn_once(self, message: str) -> None:
        self._log([(logging.WARNING, message)])

    def _log(self, notices: Iterable[tuple[int, str]]) -> None:
        """Logs what an actor has to say, once however many say it."""
        for level, message in notices:
            if message not in self._logged:
                self._logged.add(message)
                log.log(level, "%s", message)

    def _report(self, judged: Mapping[str, float] | None = None) -> None:
        workers = len(self.worker_pool.ready) if self.plan.settings.workers else 0
        self.last_line = {
            **self.metrics.line(workers),
            "workers_lost": self.worker_pool.replaced,
            **(judged or {}),
        }
        self.folder.report(self.last_line)

    def _tell(self) -> None:
        for listener in self.listeners:
            try:
                answer = listener(dict(self.last_line))
            except SystemExit as error:
                raise CallbackExit(error.code) from error
            if answer and not isinstance(answer, bool | np.bool_) and not self._dismissed:
                log.warning(
                    "The callback returned %s, which counts as True and stops the run. "
                    "To go on, return None.",
                    reprlib.repr(answer),
                )
            self._dismissed |= bool(answer)


def _holds_nan(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_nan, value.values()))
    return isinstance(value, np.ndarray | float) and bool(np.isnan(value).any())
