"""The driver's event loop. A schedule calls it to move rollouts from the workers to the learner."""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rollick.config import values
from rollick.output import pipes
from rollick.output.endings import Reason
from rollick.runtime import POLL_S, Future, Lost, Runtime
from rollick.store.checkpoints import Checkpoint
from rollick.store.folder import RunFolder
from rollick.system.interrupts import Interrupts
from rollick.training.builder import Builder
from rollick.training.checkpointing import Checkpointer
from rollick.training.evaluating import Evaluations
from rollick.training.learner_handle import LearnerHandle
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan
from rollick.training.reporting import Notices, Reporter
from rollick.training.review import Review
from rollick.training.steering import Steering
from rollick.training.workers import WorkerHandle, WorkerPool
from rollout.envs.pool import Call
from rollout.episodes import RolloutStats
from rollout.sampling_trial import Trial

# At the end of a run with no return yet, its first episodes get this long to finish.
PLAY_OUT_S = 2.0

log = logging.getLogger("rollick")


class RolloutRequest(NamedTuple):
    """A rollout that a worker has been asked for, or a series of that `length`."""

    worker: WorkerHandle
    rollout: Future
    rollout_stats: Future
    length: int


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
        self.metrics = Metrics(checkpoint, plan.settings.limits())
        self.notices, self.interrupts = Notices(), Interrupts()
        self.reason: Reason | None = None
        self._begun = False
        self._last_crash = ""
        self._uncounted: list[RolloutRequest] = []  # kept only while there is no `return_mean`
        build = partial(builder.for_learner().learner, plan.learner_inputs)
        self.learner = LearnerHandle(runtime, build, plan.settings, self.metrics, self.notices)
        self.learner.start(checkpoint)
        self._builder, self._first_step = builder, self.metrics.sent
        self.steering = Steering(plan, checkpoint)
        self._note_stage()
        self.worker_pool = WorkerPool(runtime, self._worker_recipe)
        build_evaluator = builder.for_learner().evaluation_worker
        self.evaluations = Evaluations(
            plan, runtime, build_evaluator, self.steering, self.interrupts, checkpoint
        )
        self.reporter = Reporter(self.metrics, folder, self._count_workers)
        self.review = Review(plan, runtime, self.metrics, self.evaluations.mode)
        parts = self.learner, self.metrics, self.reporter, self.steering
        self.checkpointer = Checkpointer(
            plan,
            folder,
            *parts,
            checkpoint,
            mode=self.evaluations.mode,
            try_sampling=self._try_sampling,
        )

    def _steered_builder(self) -> Builder:
        settings = self._builder.settings.model_copy(update=self.steering.learner_changes)
        make_env = self._builder.make_env and self.steering.source
        return dataclasses.replace(self._builder, settings=settings, make_env=make_env)

    def _worker_recipe(self, index: int, generation: int) -> Callable[[], Any]:
        steered = list(self.steering.calls), self.steering.env_version
        return partial(
            self._steered_builder().worker, self._first_step, index, generation, *steered
        )

    def run(self, schedule: Callable[["Trainer"], None]) -> None:
        """Runs `schedule` to its end and saves. If a result is lost, it starts `schedule` again."""
        while True:
            try:
                self._connect_to_learner()
                if not self._begun:
                    self._begin()
                schedule(self)
                self._finish()
                return
            except Lost as error:
                self.learner.count_loss(error)
                self.learner.forget_batches(error)

    def _finish(self) -> None:
        """At an ordinary end, the last policy is evaluated too, however often it was saved."""
        if self.reason and self.evaluations.under_way and self.evaluations.own_worker:
            self._receive_evaluation()
        if self.reason and self.checkpointer.unsaved and self.metrics.episodes:
            self._play_out_first_episodes()
        if self.checkpointer.unsaved or (self.reason and self._lacks_evaluation):
            self.checkpointer.save(self._evaluate if self.reason else None, last=bool(self.reason))
        self.checkpointer.amend()
        self.checkpointer.save_replay()

    def _play_out_first_episodes(self) -> None:
        """A short run has no fair return until each environment has ended an episode.

        These steps are neither learned from nor counted.
        """
        until, turns = time.monotonic() + PLAY_OUT_S, itertools.count()
        while not self.metrics.recent.returns and time.monotonic() < until:
            if self.interrupts.cause or not (ready := self.worker_pool.ready):
                return
            if not self._uncounted:
                self.request_rollout(ready[next(turns) % len(ready)], self.learner.weights)
            if self.runtime.wait([self._uncounted[0].rollout_stats], POLL_S) is not None:
                rollout_stats = self.receive_rollout(self._uncounted.pop(0))
                if rollout_stats and rollout_stats.env_version == self.metrics.env_version:
                    self.metrics.recent.add(rollout_stats)

    @property
    def _lacks_evaluation(self) -> bool:
        evaluated = self.checkpointer.evaluated_at == self.metrics.sent
        return bool(self.plan.settings.eval.every_steps) and not evaluated

    def _connect_to_learner(self) -> None:
        """A learner that does not answer is replaced, and with it all the others."""
        self.reason = self.evaluations.under_way = None
        try:
            self._handle_events_until(lambda: not self.learner.unbuilt(), self.learner.unbuilt)
            self.learner.synchronize()
            self.learner.configure(self.steering.learner_changes)
        except Lost as error:
            log.warning("The learner was lost, and goes back to the last checkpoint. %s", error)
            self._restart_learner()
            raise

    def _restart_learner(self) -> None:
        self.learner.stop()
        checkpoint = self.plan.saved_in(self.folder.path)
        self.learner.start(checkpoint)
        self.metrics.reset(checkpoint)
        self.checkpointer.last = self.checkpointer.evaluated_at = None
        if self.steering.env_version:  # the checkpoint's may be from another environment
            self.metrics.forget_episodes()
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
            target = self.steering.settings.stop_return if self.steering.in_last_stage else None
            # A run that is resumed at its target goes on, unless only its evaluation is missing.
            is_new = self.checkpointer.unsaved or self._lacks_evaluation
            if is_new and self.metrics.reached(target):
                self.reason = "stop_return"
            elif self.plan.is_complete(self.metrics.sent, self.metrics.group_steps):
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

    def request_rollout(
        self, worker: WorkerHandle, weights: Future, length: int = 1
    ) -> RolloutRequest:
        ready = self.worker_pool.ready
        rank = sum(one.index < worker.index for one in ready), len(ready)
        call: tuple[Any, ...] = "collect", weights, rank
        if length > 1:
            call = "collect_series", weights, rank, length
        with self.interrupts.abandoning():  # with `workers` 0, the environments step in this call
            rollout, rollout_stats = self.runtime.call_pair(worker.handle, *call)
        self.learner.announce(rollout)
        request = RolloutRequest(worker, rollout, rollout_stats, length)
        if not self.metrics.recent.returns:
            self._uncounted.append(request)
        return request

    def receive_rollout(self, request: RolloutRequest) -> RolloutStats | None:
        """Returns None if its worker was lost, which is then replaced."""
        try:
            rollout_stats: RolloutStats = self.runtime.get(request.rollout_stats)
        except Lost as error:
            if not error.actor_died:
                raise
            self.worker_pool.lose(request.worker, error)
            return None
        self.worker_pool.note_delivery(request.worker)
        self.notices.log(rollout_stats.notices)
        self.metrics.env_failures += len(rollout_stats.crashes)
        if rollout_stats.crashes and rollout_stats.crashes[-1] != self._last_crash:
            self._last_crash = crash = rollout_stats.crashes[-1]
            log.warning("An environment was replaced, which ended its episode. %s", crash)
        return rollout_stats

    def finish_batch(self, delivered: Sequence[tuple[Future, RolloutStats]]) -> Future:
        """Sends the rollouts to the learner, counts them, and saves if their steps call for it.

        Returns the future of the weights that follow this batch.
        """
        before = self.metrics.sent
        weights = self.learner.send_batch([rollout for rollout, _ in delivered])
        for rollout, rollout_stats in delivered:
            self.metrics.add_rollout(rollout_stats)
            self.review.add(rollout, rollout_stats)
            self.evaluations.mode.add_rollout(rollout_stats)
            self.steering.add_rollout(rollout_stats)
        if self._uncounted:
            counted = {id(rollout) for rollout, _ in delivered}
            waiting = [one for one in self._uncounted if id(one.rollout) not in counted]
            self._uncounted = [] if self.metrics.recent.returns else waiting
        settings = self.plan.settings
        save, evaluate = (
            bool(every and self.metrics.sent // every > before // every)
            for every in (settings.checkpoint_every_steps, settings.eval.every_steps)
        )
        if not self.stopping and (save or evaluate):
            self._save(evaluate)
        if (tracks := self.steering.tracks_done(self.metrics)) and not self.stopping:
            self._begin_next_stage(tracks)
        return weights

    def _save(self, evaluate: bool) -> None:
        evaluations = self.evaluations
        if not (evaluate and evaluations.parallel):
            self.checkpointer.save(self._evaluate if evaluate else None)
        elif evaluations.under_way:
            self.notices.warn(
                "An evaluation is left out, as the one before has not ended. Raise "
                "`eval.every_steps`, or lower `eval.episodes`."
            )
            self.checkpointer.save()
        else:
            self.checkpointer.save()
            evaluations.begin(self.learner.weights, self.checkpointer.last)

    def _receive_evaluation(self) -> None:
        request, self.evaluations.under_way = self.evaluations.under_way, None
        assert request and request.checkpoint
        if scores := self.evaluations.scores(request):
            self.checkpointer.save_scores(scores, request.checkpoint)

    def _begin_next_stage(self, tracks: Sequence[int]) -> None:
        if self.checkpointer.unsaved:
            self.checkpointer.save()  # so that a line shows what ended the stage
        self.steering.next_stage(tracks)
        self._note_stage()
        self._change_envs()
        self.checkpointer.clear_replay()
        self.checkpointer.amend()

    def _note_stage(self) -> None:
        if self.plan.settings.curriculum:
            self.metrics.stage = stage = self.steering.stage
            what = self.steering.description
            log.info("From step %s, stage %d plays %s.", f"{self.metrics.sent:,}", stage, what)

    def _change_envs(self) -> None:
        self.metrics.env_version = self.steering.env_version
        self.metrics.forget_episodes()
        self._forget_best_return()
        self.worker_pool.tell("change_env", self.steering.source, self.steering.env_version)

    def _forget_best_return(self) -> None:
        """Returns in another environment do not compare. Evaluation's does not change."""
        if not self.plan.settings.eval.every_steps:
            self.metrics.best = -math.inf

    def set(self, key: str, value: Any) -> None:
        if not self.steering.set(key, value):
            return
        if self.steering.env_version != self.metrics.env_version:
            self._change_envs()
        else:
            self.learner.configure(self.steering.learner_changes)
            self.worker_pool.tell("explore", self._steered_builder().exploration())

    def call_envs(self, call: Call, keep: bool) -> list[Any]:
        """A call that fails is not kept."""
        method, args = call
        call = method, tuple(values.decode(list(args), "call_envs"))
        pool, stored = self.worker_pool, self.steering.stored_call(call) if keep else None
        asked = [self.runtime.call(one.handle, "call_envs", call, keep) for one in pool.ready]
        results = [result for answer in pool.answers(asked) for result in answer]
        if stored:
            self.steering.add_call(stored)
            self._forget_best_return()
            for worker in pool.starting.values():
                self.runtime.call(worker.handle, "call_deferred", "call_envs", call, keep)
        return results

    def handle_events(self, futures: Sequence[Future], timeout: float = POLL_S) -> Future | None:
        """One turn of the event loop. Returns one of `futures` that is done, or None.

        A turn waits for the next result, takes it in if it is the learner's report or a new
        worker, and then reports and saves if that is due.
        """
        reports = self.learner.pending[0].reports if self.learner.pending else ()
        scored = [self.evaluations.under_way.last] if self.evaluations.under_way else []
        awaited = [*scored, *reports, *self.worker_pool.starting, *futures]
        done = self.runtime.wait(awaited, timeout) if awaited else None
        batch_gets_line = False
        if done in reports:
            batch_gets_line, done = self.learner.receive_report(), None
        elif done in scored:
            self._receive_evaluation()
            done = None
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
        """Training waits for this one."""
        worker = self.evaluations.own_worker or self.worker_pool.to_wait_for
        if worker is None:
            return {}
        return self.evaluations.scores(self.evaluations.request(worker, self.learner.weights))

    def _try_sampling(self, weights: Future, trial: Trial, **when: bool) -> bool | None:
        if (worker := self.worker_pool.to_wait_for) is None:
            return None
        return self.evaluations.try_sampling(worker, weights, trial, **when)

    def _count_workers(self) -> tuple[int, int]:
        in_use = len(self.worker_pool.ready) if self.plan.settings.workers else 0
        return in_use, self.worker_pool.replaced
