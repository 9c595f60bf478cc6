"""The driver's event loop. A schedule calls it to move rollouts from the workers to the learner."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from rollick.runtime import POLL_S, Future, Lost, Runtime
from rollick.store.checkpoints import Checkpoint
from rollick.store.folder import RunFolder
from rollick.training import pipes
from rollick.training.builder import Builder
from rollick.training.checkpointing import Checkpointer
from rollick.training.endings import Reason
from rollick.training.evaluating import evaluate_on_worker
from rollick.training.interrupts import Interrupts
from rollick.training.learner_handle import LearnerHandle
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan
from rollick.training.reporting import Notices, Reporter
from rollick.training.workers import WorkerHandle, WorkerPool
from rollout.episodes import RolloutStats

log = logging.getLogger("rollick")


class RolloutRequest(NamedTuple):
    """A rollout that a worker has been asked for."""

    worker: WorkerHandle
    rollout: Future
    rollout_stats: Future


class Trainer:
    """`reason` is None until the run has reached one of its ordinary ends."""

    def __init__(
        self,
        plan: Plan,
        builder: Builder,
        runtime: Runtime,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.plan, self.runtime, self.folder = plan, runtime, folder
        self.metrics, self.notices, self.interrupts = Metrics(checkpoint), Notices(), Interrupts()
        self.reason: Reason | None = None
        self._begun = False
        self._last_crash = ""
        build = partial(builder.for_learner().learner, plan.learner_inputs)
        self.learner = LearnerHandle(runtime, build, plan.settings, self.metrics, self.notices)
        self.learner.start(checkpoint)
        self.worker_pool = WorkerPool(runtime, partial(builder.worker, self.metrics.sent))
        self.reporter = Reporter(self.metrics, folder, self._count_workers)
        self.checkpointer = Checkpointer(plan, folder, self.learner, self.metrics, self.reporter)

    def run(self, schedule: Callable[["Trainer"], None]) -> None:
        """Runs `schedule` to its end and saves. If a result is lost, it starts `schedule` again."""
        while True:
            try:
                self._connect_to_learner()
                if not self._begun:
                    self._begin()
                schedule(self)
                if self.checkpointer.unsaved:
                    self.checkpointer.save(self._evaluate if self.reason else None)
                return
            except Lost as error:
                self.learner.count_loss(error)
                self.learner.forget_batches(error)

    def _connect_to_learner(self) -> None:
        """A learner that does not answer is replaced, and with it all the others."""
        self.reason = None
        try:
            self._handle_events_until(lambda: not self.learner.unbuilt(), self.learner.unbuilt)
            self.learner.synchronize()
        except Lost as error:
            log.warning("The learner was lost, and goes back to the last checkpoint. %s", error)
            self._restart_learner()
            raise

    def _restart_learner(self) -> None:
        self.learner.stop()
        checkpoint = self.plan.saved_in(self.folder.path)
        self.learner.start(checkpoint)
        self.metrics.reset(checkpoint)
        self.reporter.rewind()
        self.checkpointer.mark_saved()

    def _begin(self) -> None:
        """Waits for the workers that the run needs, and starts its clock."""
        pool = self.worker_pool
        self._handle_events_until(lambda: len(pool.ready) >= self.runtime.needed)
        if waiting := len(pool.starting):
            log.info("Starting with %d workers; %d more are asked for.", len(pool.ready), waiting)
        self.metrics.start_clock()
        self._begun = True

    @property
    def stopping(self) -> bool:
        """Whether the run should end. At an ordinary end it also sets `reason`."""
        if self.reason is None:
            if self.checkpointer.unsaved and self.metrics.reached(self.plan.settings.stop_return):
                self.reason = "stop_return"
            elif self.metrics.sent >= self.plan.settings.steps:
                self.reason = "steps"
            elif self.reporter.stop_requested:
                self.reason = "callback"
        # With nobody reading, the run still goes on until there is something to save.
        unread = pipes.closed.is_set() and self.metrics.sent > 0
        return bool(self.reason or self.interrupts.cause or unread)

    def ready_workers(self) -> list[WorkerHandle]:
        """The workers that are ready. If none is, it waits for one."""
        self._handle_events_until(lambda: bool(self.worker_pool.ready))
        return self.worker_pool.ready

    def request_rollout(self, worker: WorkerHandle, weights: Future) -> RolloutRequest:
        ready = self.worker_pool.ready
        rank = sum(one.index < worker.index for one in ready), len(ready)
        with self.interrupts.abandoning():  # with `workers` 0, the environments step in this call
            rollout, rollout_stats = self.runtime.call_pair(worker.handle, "collect", weights, rank)
        self.learner.announce(rollout)
        return RolloutRequest(worker, rollout, rollout_stats)

    def receive_rollout(self, request: RolloutRequest) -> RolloutStats | None:
        """Returns None if its worker was lost, which is then replaced."""
        try:
            rollout_stats: RolloutStats = self.runtime.get(request.rollout_stats)
        except Lost as error:
            if not error.actor_died:
                raise
            self.worker_pool.lose(request.worker, error)
            return None
        self.worker_pool.note_delivery()
        self.notices.log(rollout_stats.notices)
        self.metrics.env_failures += len(rollout_stats.crashes)
        if rollout_stats.crashes and rollout_stats.crashes[-1] != self._last_crash:
            self._last_crash = crash = rollout_stats.crashes[-1]
            log.warning("An environment was replaced, and its episode dropped. %s", crash)
        return rollout_stats

    def finish_batch(self, delivered: Sequence[tuple[Future, RolloutStats]]) -> Future:
        """Sends the rollouts to the learner, counts them, and saves if their steps call for it.

        Returns the future of the weights that follow this batch.
        """
        before = self.metrics.sent
        weights = self.learner.send_batch([rollout for rollout, _ in delivered])
        for _, rollout_stats in delivered:
            self.metrics.add_rollout(rollout_stats)
        settings = self.plan.settings
        save, evaluate = (
            bool(every and self.metrics.sent // every > before // every)
            for every in (settings.checkpoint_every_steps, settings.eval.every_steps)
        )
        if not self.stopping and (save or evaluate):
            self.checkpointer.save(self._evaluate if evaluate else None)
        return weights

    def handle_events(self, futures: Sequence[Future], timeout: float = POLL_S) -> Future | None:
        """One turn of the event loop. Returns one of `futures` that is done, or None.

        A turn waits for the next result, takes it in if it is the learner's report or a new
        worker, and then reports and saves if that is due.
        """
        reports = self.learner.pending[0].reports if self.learner.pending else ()
        awaited = [*reports, *self.worker_pool.starting, *futures]
        done = self.runtime.wait(awaited, timeout) if awaited else None
        batch_gets_line = False
        if done in reports:
            batch_gets_line, done = self.learner.receive_report(), None
        elif done in self.worker_pool.starting:
            self.worker_pool.admit(done)
            done = None
        self._report_and_save_if_due(batch_gets_line)
        return done

    def _handle_events_until(
        self, condition: Callable[[], bool], futures: Callable[[], list[Future]] = list
    ) -> None:
        since = time.monotonic()
        while not condition():
            if self.interrupts.cause:
                raise KeyboardInterrupt
            self.runtime.explain_wait(time.monotonic() - since, self._begun)
            self.handle_events(futures())

    def _report_and_save_if_due(self, batch_gets_line: bool) -> None:
        unsaved, save_due = self.checkpointer.unsaved, self.checkpointer.is_due
        time_for_line = self.reporter.is_due and bool(self.reporter.last_line or unsaved)
        # A save writes its own line, for the last batch that the learner has.
        save_follows = unsaved and (save_due or self.stopping) and not self.learner.pending
        if (batch_gets_line or time_for_line) and not save_follows:
            self.reporter.report()
        if save_due and not self.stopping:
            self.checkpointer.save()

    def _evaluate(self) -> dict[str, float]:
        if not self.worker_pool.ready:
            return {}
        worker, weights = self.worker_pool.ready[-1], self.learner.weights
        return evaluate_on_worker(self.plan, self.runtime, worker, weights, self.interrupts)

    def _count_workers(self) -> tuple[int, int]:
        in_use = len(self.worker_pool.ready) if self.plan.settings.workers else 0
        return in_use, self.worker_pool.replaced
