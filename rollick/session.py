"""The driver's side of a run: it keeps the actors alive, counts, reports and saves."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from policies.errors import RunError
from rollick.checkpoints import Checkpoint
from rollick.crew import Crew, Member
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


class Session:
    """Each of `listeners` hears every line of metrics, and ends the run by returning True."""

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
        self.interrupted = threading.Event()
        self.listeners: list[Listener] = []
        self._dismissed = self._begun = False
        self._recoveries = 0
        self._last_crash = ""
        self._logged: set[str] = set()
        self._learning: deque[tuple[Future, Future]] = deque()
        self._start_learner(checkpoint)
        self.crew = Crew(runtime, partial(recipe.worker, self.tally.sent))

    def _start_learner(self, checkpoint: Checkpoint | None) -> None:
        state = checkpoint.learner if checkpoint else None
        build = partial(self.recipe.for_learner().learner, self.plan.lessons, state)
        self.learner, self._built = self.runtime.start("learner", build)
        self.tally = Tally(checkpoint)
        self.folder.rewind(self.tally.steps, self.tally.time_s)
        self._saved_at, self._saved_steps = time.monotonic(), self.tally.steps

    def run(self, flow: Callable[["Session"], None]) -> None:
        """Runs `flow` to its end and saves. After a loss it starts `flow` again."""
        while True:
            try:
                self._meet_learner()
                flow(self)
                if self.unsaved:
                    self.save(judge=True)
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
        try:
            self._await(lambda: bool(self.runtime.wait([self._built], 0)), self._built)
            self.runtime.get(self._built)
            report = self.runtime.get(self.runtime.call(self.learner, "standing"))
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
            if self.interrupted.is_set():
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
        return bool(self.tally.sent > self._saved_steps)

    @property
    def stopping(self) -> bool:
        settings, tally = self.plan.settings, self.tally
        done = tally.sent >= settings.steps or (
            self.unsaved and tally.reached(settings.stop_return)
        )
        return done or self._dismissed or self.interrupted.is_set()

    def order(self, worker: Member, weights: Future) -> Order:
        rank = sum(one.index < worker.index for one in self.crew.ready), len(self.crew.ready)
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
        self._learning.append((weights, report))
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
        report = [self._learning[0][1]] if self._learning else []
        waited = [*report, *self.crew.starting, *futures]
        done = self.runtime.wait(waited, timeout) if waited else None
        if report and done == report[0]:
            self._hear_learner()
            done = None
        elif done in self.crew.starting:
            self.crew.admit(done)
            done = None
        due = time.monotonic() - self._saved_at >= self.plan.settings.checkpoint_every_s
        if due and self.unsaved:
            self.save()
        elif self.tally.since_line_s >= REPORT_EVERY_S and (self.metrics or self.unsaved):
            self._report()
            self._tell()
        return done

    def save(self, judge: bool = False) -> None:
        """Lets the learner finish, writes a line of metrics, and saves exactly that state."""
        while self._learning:
            self._hear_learner()
        calls = [self.runtime.call(self.learner, method) for method in ("statistics", "state")]
        statistics, state = map(self.runtime.get, calls)
        self.tally.statistics |= statistics
        judged = self._judge() if judge and self.plan.settings.eval.every_steps else {}
        self._report(judged)
        described = self.plan.stored_settings(), self.plan.world, self.recipe.design
        best = bool(judged or not self.plan.settings.eval.every_steps)
        best = best and self.tally.is_best(judged.get("eval_return_mean"))
        self.folder.save(Checkpoint(*described, state, self.tally.state()), best)
        self._saved_at, self._saved_steps, self._recoveries = time.monotonic(), self.tally.sent, 0
        self._tell()

    def _judge(self) -> dict[str, float]:
        """Has a worker play with the learner's weights. Ctrl-C or its loss leave them unjudged."""
        settings, episodes = self.plan.settings, None
        if self.crew.ready and not self.interrupted.is_set():
            asked = settings.eval.episodes, settings.seed, settings.eval.longest
            episodes = self.runtime.call(
                self.crew.ready[-1].handle, "evaluate", self.weights, *asked
            )
        while episodes is not None and not self.interrupted.is_set():
            if self.runtime.wait([episodes], POLL_S):
                with suppress(Lost):
                    found = summarize(self.plan.world, self.runtime.get(episodes))
                    return {f"eval_{k}": x for k, x in found.items() if isinstance(x, float)}
                break
        return {}

    def _hear_learner(self) -> None:
        weights, report = self._learning.popleft()
        self.tally.add_report(report := self.runtime.get(report))
        self._log(report.notices)
        self.weights = weights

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
            self._dismissed |= bool(listener(dict(self.metrics)))
