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
from rollick import pipes
from rollick.checkpoints import Checkpoint
from rollick.crew import Crew, Member
from rollick.endings import CallbackExit, Reason
from rollick.interrupts import Interrupts
from rollick.judging import summarize
from rollick.plan import Plan
from rollick.recipe import Recipe
from rollick.run_folder import RunFolder
from rollick.runtime import Future, Lost, Runtime
from rollick.tally import Tally
from rollout.episodes import Receipt

REPORT_EVERY_S = 1.0
POLL_S = 0.2
MOST_RECOVERIES_PER_CHECKPOINT = 6

Listener = Callable[[Mapping[str, Any]], object]

log = logging.getLogger("rollick")


class Order(NamedTuple):
    """A shipment that a worker has been asked for."""

    worker: Member
    shipment: Future
    receipt: Future


class Learning(NamedTuple):
    """A batch that the learner has been given. It has `statistics` if it gets a line of metrics."""

    weights: Future
    report: Future
    statistics: Future | None


class Session:
    """Each of `listeners` hears every line of metrics, and ends the run by returning True.

    `reason` is None until the run has reached one of its ordinary ends.
    """

    def __init__(
        self,
        plan: Plan,
        recipe: Recipe,
        runtime: Runtime,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.plan, self.runtime, self.folder, self.recipe = plan, runtime, folder, recipe
        self.metrics: dict[str, Any] = {}
        self.interrupts = Interrupts()
        self.reason: Reason | None = None
        self.listeners: list[Listener] = []
        self._dismissed = self._begun = False
        self._recoveries = 0
        self._last_crash = ""
        self._logged: set[str] = set()
        self._learning: deque[Learning] = deque()
        self._start_learner(checkpoint)
        self.crew = Crew(runtime, partial(recipe.worker, self.tally.sent))

    def _start_learner(self, checkpoint: Checkpoint | None) -> None:
        state = checkpoint.learner if checkpoint else None
        build = partial(self.recipe.for_learner().learner, self.plan.lessons, state)
        self.learner, self._built = self.runtime.start("learner", build)
        self.tally = Tally(checkpoint)
        self.folder.rewind(self.tally.steps, self.tally.time_s)
        self._saved_at, self.saved_steps = time.monotonic(), self.tally.steps

    def run(self, flow: Callable[["Session"], None]) -> None:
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
        self.tally.stand_at(report)
        if not self._begun:
            self._await(lambda: len(self.crew.ready) >= self.runtime.needed)
            if waiting := len(self.crew.starting):
                log.info(
                    "Starting with %d workers; %d more are asked for.",
                    len(self.crew.ready),
                    waiting,
                )
            self.tally.start_clock()
            self._begun = True

    def _await(self, condition: Callable[[], bool], *futures: Future) -> None:
        since = time.monotonic()
        while not condition():
            if self.interrupts.cause:
                raise KeyboardInterrupt
            self.runtime.explain_wait(time.monotonic() - since, self._begun)
            self.wait(futures)

    def workers(self) -> list[Member]:
        """Those that are ready. If none is, it waits for one."""
        self._await(lambda: bool(self.crew.ready))
        return self.crew.ready

    @property
    def backlog(self) -> int:
        """Batches that the learner has not finished."""
        return len(self._learning)

    @property
    def unsaved(self) -> bool:
        return bool(self.tally.sent > self.saved_steps)

    @property
    def stopping(self) -> bool:
        if self.reason is None:
            if self.unsaved and self.tally.reached(self.plan.settings.stop_return):
                self.reason = "stop_return"
            elif self.tally.sent >= self.plan.settings.steps:
                self.reason = "steps"
            elif self._dismissed:
                self.reason = "callback"
        # With nobody reading, the run still goes on until there is something to save.
        unread = pipes.closed.is_set() and self.tally.sent > 0
        return bool(self.reason or self.interrupts.cause or unread)

    def order(self, worker: Member, weights: Future) -> Order:
        rank = sum(one.index < worker.index for one in self.crew.ready), len(self.crew.ready)
        with self.interrupts.abandoning():  # with `workers` 0, the environments step in this call
            order = Order(worker, *self.runtime.call_pair(worker.handle, "collect", weights, rank))
        self.runtime.announce(self.learner, order.shipment)
        return order

    def receive(self, order: Order) -> Receipt | None:
        """None if its worker was lost, which is then replaced."""
        try:
            receipt: Receipt = self.runtime.get(order.receipt)
        except Lost as error:
            if not error.own:
                raise
            self.crew.lose(order.worker, error)
            return None
        self.crew.delivered()
        self._log(receipt.notices)
        self.tally.env_failures += len(receipt.crashes)
        if receipt.crashes and receipt.crashes[-1] != self._last_crash:
            self._last_crash = receipt.crashes[-1]
            log.warning(
                "An environment was replaced, and its episode dropped. %s", self._last_crash
            )
        return receipt

    def learn(self, delivered: Sequence[tuple[Future, Receipt]]) -> Future:
        """Hands shipments to the learner, and returns the future of the weights after them."""
        before = self.tally.sent
        shipments = [shipment for shipment, _ in delivered]
        weights, report = self.runtime.call_pair(self.learner, "learn", *shipments)
        due = self.tally.count_batch()
        statistics = self.runtime.call(self.learner, "statistics") if due else None
        self._learning.append(Learning(weights, report, statistics))
        for _, receipt in delivered:
            self.tally.add_receipt(receipt)
        settings = self.plan.settings
        save, judge = (
            bool(every and self.tally.sent // every > before // every)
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
        waited = [*report, *self.crew.starting, *futures]
        done = self.runtime.wait(waited, timeout) if waited else None
        line_due = False
        if report and done == report[0]:
            line_due, done = self._hear_learner(), None
        elif done in self.crew.starting:
            self.crew.admit(done)
            done = None
        line_due |= self.tally.since_line_s >= REPORT_EVERY_S and bool(self.metrics or self.unsaved)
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
        self.tally.statistics |= self._ask_learner("statistics")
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
        self.tally.stand_at(self._ask_learner("standing"))
        if not self.unsaved:
            return
        with suppress(RunError, UsageError):  # they may be what the run failed on
            self.tally.statistics |= self._ask_learner("statistics")
        state = self._ask_learner("state")
        if _holds_nan({name: part for name, part in state.items() if name != "algorithm"}):
            raise RunError("The learner's state holds NaN.")
        self._report_and_store(state, {})

    def _ask_learner(self, method: str) -> Any:
        return self.runtime.get(self.runtime.call(self.learner, method))

    def _report_and_store(self, state: dict[str, Any], judged: Mapping[str, float]) -> None:
        self._report(judged)
        scored = bool(judged or not self.plan.settings.eval.every_steps)
        self._store(state, best=scored and self.tally.is_best(judged.get("eval_return_mean")))

    def _store(self, state: dict[str, Any], best: bool) -> None:
        self.folder.save(self.plan.checkpoint(state, self.tally.state()), best)
        self._saved_at, self.saved_steps, self._recoveries = time.monotonic(), self.tally.sent, 0

    def _judge(self) -> dict[str, float]:
        """Has a worker play with the learner's weights. Its loss leaves them without a score."""
        settings = self.plan.settings
        if not self.crew.ready:
            return {}
        asked = self.weights, settings.eval.episodes, settings.seed, settings.eval.longest
        try:
            with self.interrupts.abandoning():
                played = self.runtime.call(self.crew.ready[-1].handle, "evaluate", *asked)
            while not self.runtime.wait([played], POLL_S):
                if self.interrupts.cause:
                    raise KeyboardInterrupt
            found = summarize(self.plan.world, self.runtime.get(played))
        except Lost as error:
            log.warning("An evaluation was lost with its worker, and is left out. %s", error)
            return {}
        except RunError as error:
            raise RunError(f"An evaluation failed. {error}") from None
        return {f"eval_{name}": x for name, x in found.items() if isinstance(x, float)}

    def _hear_learner(self) -> bool:
        """Takes in the oldest batch's report, and says whether it gets a line of metrics."""
        batch = self._learning.popleft()
        self.tally.add_report(report := self.runtime.get(batch.report))
        self._log(report.notices)
        self.weights = batch.weights
        if batch.statistics is not None:
            self.tally.statistics |= self.runtime.get(batch.statistics)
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
        workers = len(self.crew.ready) if self.plan.settings.workers else 0
        self.metrics = {
            **self.tally.line(workers),
            "workers_lost": self.crew.replaced,
            **(judged or {}),
        }
        self.folder.report(self.metrics)

    def _tell(self) -> None:
        for listener in self.listeners:
            try:
                answer = listener(dict(self.metrics))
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
