"""The two orders in which rollouts flow from the workers to the learner.

The driver handles only futures and receipts here. Rows and weights pass from actor to actor.
"""

import itertools
from collections import deque

from rollick.config.schema import OnPolicySettings
from rollick.runtime import Future
from rollick.training.trainer import RolloutRequest, Trainer
from rollick.training.workers import WorkerHandle
from rollout.episodes import RolloutStats


def flow(trainer: Trainer) -> None:
    settings = trainer.plan.settings
    if not isinstance(settings, OnPolicySettings):
        as_they_arrive(trainer, 1, overlap=True, max_lag=None)
        return
    rollouts = settings.batch // (settings.envs_per_worker * settings.unroll)
    rounds, workers = trainer.plan.algorithm.rounds, trainer.runtime.workers
    at_once = 2 * rollouts if settings.overlap else rollouts
    if (rounds or not settings.overlap) and workers > at_once:
        trainer.warn_once(
            f"The {workers} workers take turns, {at_once} at a time, because `batch` is only "
            f"{rollouts} x `envs_per_worker` x `unroll`. Lower `envs_per_worker` to use them all."
        )
    if rounds:
        in_rounds(trainer, rollouts, settings.overlap)
    else:
        as_they_arrive(trainer, rollouts, settings.overlap, settings.max_lag)


def in_rounds(trainer: Trainer, rollouts: int, overlap: bool) -> None:
    """Batch k + 1 is gathered with the weights from before batch k, or without overlap after it.

    Nothing depends on the clock, so a seed repeats. Each round is asked for as soon as its
    weights have a future, so no actor waits for the driver. Others make up for a lost worker.
    Workers take turns across rounds, so all get work however few rollouts a batch has.
    """
    turns = itertools.count()

    def order(weights: Future) -> RolloutRequest:
        workers = trainer.workers()
        return trainer.order(workers[next(turns) % len(workers)], weights)

    def gather(weights: Future) -> tuple[Future, list[RolloutRequest]]:
        return weights, [order(weights) for _ in range(rollouts)]

    rounds = deque(gather(trainer.weights) for _ in range(1 + overlap))
    while not trainer.stopping:
        weights, orders = rounds.popleft()
        delivered: list[tuple[Future, RolloutStats]] = []
        while (place := len(delivered)) < rollouts:
            if trainer.wait([orders[place].rollout_stats]) is None:
                if trainer.stopping:
                    return
            elif rollout_stats := trainer.receive(orders[place]):
                delivered.append((orders[place].rollout, rollout_stats))
            else:
                orders[place] = order(weights)
        weights = trainer.learn(delivered)
        if not trainer.stopping:
            rounds.append(gather(weights))


def as_they_arrive(trainer: Trainer, rollouts: int, overlap: bool, max_lag: int | None) -> None:
    """Each worker goes on with the newest weights there are, so a slow one holds up nobody.

    A worker waits only until the learner has reached what it delivered. If all waited for the
    whole backlog, they would start together, deliver together, and wait again in every round.
    A rollout that is over `max_lag` versions older than usual is dropped.
    """
    batches = 0
    idle: dict[WorkerHandle, int] = {}  # and how many batches the learner had been given by then
    gathering: dict[Future, RolloutRequest] = {}
    delivered: list[tuple[Future, RolloutStats]] = []
    sent: Future = None

    def ask(worker: WorkerHandle) -> Future:
        order = trainer.order(worker, trainer.weights)
        gathering[order.rollout_stats] = order
        return trainer.weights

    while not trainer.stopping:
        busy = {order.worker for order in gathering.values()}
        idle = {one: idle.get(one, batches) for one in trainer.workers() if one not in busy}
        # If one batch takes all that is being gathered, no newer weights will come before it.
        # Asking ahead then adds no lag, and spares each worker a wait for the driver.
        last_weights = not trainer.backlog and len(gathering) + len(delivered) <= rollouts
        if overlap and last_weights and trainer.weights is not sent:
            for worker in busy:
                sent = ask(worker)
        for worker, place in sorted(idle.items(), key=lambda pair: pair[1]):
            reached = place <= batches - trainer.backlog + 1
            needed = not trainer.backlog and len(gathering) + len(delivered) < rollouts
            if reached if overlap else needed:
                sent = ask(worker)
                del idle[worker]
        if (done := trainer.wait(list(gathering))) is None:
            continue
        order = gathering.pop(done)
        if (rollout_stats := trainer.receive(order)) is None:
            continue
        # In the usual course of things, every other worker delivers once in the meantime.
        usual_lag = len(trainer.worker_pool.ready) // rollouts
        if (
            max_lag is None
            or trainer.metrics.version - rollout_stats.version <= usual_lag + max_lag
        ):
            delivered.append((order.rollout, rollout_stats))
        else:
            trainer.warn_once(
                "Rollouts from a slow worker are dropped, and not counted, as their weights are "
                "too old. Raise `max_lag` to learn from them."
            )
        if len(delivered) == rollouts:
            trainer.learn(delivered)
            batches, delivered = batches + 1, []
            trainer.wait([], timeout=0)  # takes in the weights, if they are ready
