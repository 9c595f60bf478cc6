"""The schedules by which rollouts flow from the workers to the learner.

The driver handles only futures and RolloutStats. Rows and weights pass from actor to actor.
"""

import itertools
from collections import deque

from rollick.config.schema import OnPolicySettings
from rollick.runtime import Future
from rollick.training.series import series_length
from rollick.training.trainer import RolloutRequest, Trainer
from rollick.training.workers import WorkerHandle
from rollout.episodes import RolloutStats


def run_schedule(trainer: Trainer) -> None:
    """Chooses the schedule that suits the algorithm, and runs it until the trainer stops."""
    settings = trainer.plan.settings
    if not isinstance(settings, OnPolicySettings):
        AsTheyArrive(trainer, 1, overlap=True, max_lag=None, in_series=True).run()
        return
    rollouts = settings.batch // (settings.envs_per_worker * settings.unroll)
    rounds, workers = trainer.plan.algorithm.rounds, trainer.runtime.workers
    at_once = 2 * rollouts if settings.overlap else rollouts
    if (rounds or not settings.overlap) and workers > at_once:
        trainer.notices.warn(
            f"The {workers} workers take turns, {at_once} at a time, because `batch` is only "
            f"{rollouts} x `envs_per_worker` x `unroll`. Lower `envs_per_worker` to use them all."
        )
    if rounds:
        in_rounds(trainer, rollouts, settings.overlap)
    else:
        AsTheyArrive(trainer, rollouts, settings.overlap, settings.max_lag).run()


def in_rounds(trainer: Trainer, rollouts: int, overlap: bool) -> None:
    """Batch k + 1 is gathered with the weights from before batch k, or without overlap after it.

    Nothing depends on the clock, so a seed repeats. Each round is requested as soon as its
    weights have a future, so no actor waits for the driver. Others make up for a lost worker.
    Workers take turns across rounds, so all get work however few rollouts a batch has.
    """
    turns = itertools.count()

    def request(weights: Future) -> RolloutRequest:
        workers = trainer.ready_workers()
        return trainer.request_rollout(workers[next(turns) % len(workers)], weights)

    def request_round(weights: Future) -> tuple[Future, list[RolloutRequest]]:
        return weights, [request(weights) for _ in range(rollouts)]

    rounds = deque(request_round(trainer.learner.weights) for _ in range(2 if overlap else 1))
    while not trainer.stopping:
        weights, requests = rounds.popleft()
        delivered: list[tuple[Future, RolloutStats]] = []
        while (place := len(delivered)) < rollouts:
            if trainer.handle_events([requests[place].rollout_stats]) is None:
                if trainer.stopping:
                    return
            elif rollout_stats := trainer.receive_rollout(requests[place]):
                delivered.append((requests[place].rollout, rollout_stats))
            else:
                requests[place] = request(weights)
        weights = trainer.finish_batch(delivered)
        if not trainer.stopping:
            rounds.append(request_round(weights))


class AsTheyArrive:
    """Each worker goes on with the newest weights there are, so a slow one holds up nobody.

    A batch is the next `rollouts` that arrive. A rollout that is over `max_lag` versions older
    than usual is dropped. With `in_series`, short rollouts travel several at a time.
    """

    def __init__(
        self,
        trainer: Trainer,
        rollouts: int,
        overlap: bool,
        max_lag: int | None,
        in_series: bool = False,
    ) -> None:
        self._in_series, self._received = in_series, 0
        self._trainer, self._learner = trainer, trainer.learner
        self._rollouts, self._max_lag = rollouts, max_lag
        self._request_more = self._request_with_overlap if overlap else self._request_in_turns
        self._requests: dict[Future, RolloutRequest] = {}
        self._delivered: list[tuple[Future, RolloutStats]] = []
        self._batches_sent = 0
        # For each idle worker, how many batches had been sent when it became idle.
        self._idle_since: dict[WorkerHandle, int] = {}
        self._last_weights: Future = None

    def run(self) -> None:
        while not self._trainer.stopping:
            busy = {request.worker for request in self._requests.values()}
            self._idle_since = {
                worker: self._idle_since.get(worker, self._batches_sent)
                for worker in self._trainer.ready_workers()
                if worker not in busy
            }
            self._request_more(busy)
            if (done := self._trainer.handle_events(list(self._requests))) is not None:
                self._receive(self._requests.pop(done))
            if len(self._delivered) == self._rollouts:
                self._send_batch()

    def _request_with_overlap(self, busy: set[WorkerHandle]) -> None:
        """A worker waits only until the learner has reached the rollout that it delivered.

        If all waited for the whole backlog, they would start together, deliver together, and wait
        again in every round.
        """
        backlog = len(self._learner.pending)
        # If one batch takes all that is being gathered, no newer weights will come before it.
        # Requesting ahead then adds no lag, and spares each worker a wait for the driver.
        are_newest = not backlog and self._under_way <= self._rollouts
        if are_newest and self._learner.weights is not self._last_weights:
            for worker in busy:
                self._request(worker)
        for worker in self._longest_idle_first():
            if self._idle_since[worker] <= self._batches_sent - backlog + 1:
                self._request(worker)

    def _request_in_turns(self, _busy: set[WorkerHandle]) -> None:
        """Without overlap, workers gather exactly one batch, and only while the learner is idle."""
        for worker in self._longest_idle_first():
            if not self._learner.pending and self._under_way < self._rollouts:
                self._request(worker)

    @property
    def _under_way(self) -> int:
        """The rollouts that have been requested and not yet sent to the learner."""
        return len(self._requests) + len(self._delivered)

    def _longest_idle_first(self) -> list[WorkerHandle]:
        return sorted(self._idle_since, key=self._idle_since.__getitem__)

    def _request(self, worker: WorkerHandle) -> None:
        self._last_weights = self._learner.weights
        request = self._trainer.request_rollout(worker, self._last_weights, self._series_length())
        self._requests[request.rollout_stats] = request
        self._idle_since.pop(worker, None)

    def _series_length(self) -> int:
        if not self._in_series:
            return 1
        trainer, under_way = self._trainer, sum(one.length for one in self._requests.values())
        workers = len(trainer.worker_pool.ready)
        return series_length(
            trainer.plan.settings, trainer.metrics, self._received, under_way, workers
        )

    def _receive(self, request: RolloutRequest) -> None:
        if (rollout_stats := self._trainer.receive_rollout(request)) is None:
            return
        self._received += request.length
        lag = self._trainer.metrics.version - rollout_stats.version
        # Usually, every other worker delivers once while a rollout is gathered.
        usual_lag = len(self._trainer.worker_pool.ready) // self._rollouts
        if self._max_lag is None or lag <= usual_lag + self._max_lag:
            self._delivered.append((request.rollout, rollout_stats))
        else:
            self._trainer.notices.warn(
                "Rollouts from a slow worker are dropped, and not counted, as their weights are "
                "too old. Raise `max_lag` to learn from them."
            )

    def _send_batch(self) -> None:
        self._trainer.finish_batch(self._delivered)
        self._batches_sent, self._delivered = self._batches_sent + 1, []
        self._trainer.handle_events([], timeout=0)  # takes in the weights, if they are ready
