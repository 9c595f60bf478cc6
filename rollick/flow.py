"""The two orders in which shipments flow from the workers to the learner.

The driver handles only futures and receipts here. Rows and weights pass from actor to actor.
"""

import itertools
from collections import deque

from rollick.crew import Member
from rollick.runtime import Future
from rollick.session import Order, Session
from rollick.settings import ActorCriticSettings
from rollout.episodes import Receipt


def flow(session: Session) -> None:
    settings = session.plan.settings
    if not isinstance(settings, ActorCriticSettings):
        as_they_arrive(session, 1, overlap=True, max_lag=None)
        return
    shipments = settings.batch // (settings.envs_per_worker * settings.unroll)
    rounds, workers = session.plan.preset.rounds, session.runtime.workers
    at_once = 2 * shipments if settings.overlap else shipments
    if (rounds or not settings.overlap) and workers > at_once:
        session.warn_once(
            f"The {workers} workers take turns, {at_once} at a time, because `batch` is only "
            f"{shipments} x `envs_per_worker` x `unroll`. Lower `envs_per_worker` to use them all."
        )
    if rounds:
        in_rounds(session, shipments, settings.overlap)
    else:
        as_they_arrive(session, shipments, settings.overlap, settings.max_lag)


def in_rounds(session: Session, shipments: int, overlap: bool) -> None:
    """Batch k + 1 is gathered with the weights from before batch k, or without overlap after it.

    Nothing depends on the clock, so a seed repeats. Each round is asked for as soon as its
    weights have a future, so no actor waits for the driver. Others make up for a lost worker.
    Workers take turns across rounds, so all get work however few shipments a batch has.
    """
    turns = itertools.count()

    def order(weights: Future) -> Order:
        workers = session.workers()
        return session.order(workers[next(turns) % len(workers)], weights)

    def gather(weights: Future) -> tuple[Future, list[Order]]:
        return weights, [order(weights) for _ in range(shipments)]

    rounds = deque(gather(session.weights) for _ in range(1 + overlap))
    while not session.stopping:
        weights, orders = rounds.popleft()
        delivered: list[tuple[Future, Receipt]] = []
        while (place := len(delivered)) < shipments:
            if session.wait([orders[place].receipt]) is None:
                if session.stopping:
                    return
            elif receipt := session.receive(orders[place]):
                delivered.append((orders[place].shipment, receipt))
            else:
                orders[place] = order(weights)
        weights = session.learn(delivered)
        if not session.stopping:
            rounds.append(gather(weights))


def as_they_arrive(session: Session, shipments: int, overlap: bool, max_lag: int | None) -> None:
    """Each worker goes on with the newest weights there are, so a slow one holds up nobody.

    A worker waits only until the learner has reached what it delivered. If all waited for the
    whole backlog, they would start together, deliver together, and wait again in every round.
    A shipment that is over `max_lag` versions older than usual is dropped.
    """
    batches = 0
    idle: dict[Member, int] = {}  # and how many batches the learner had been given by then
    gathering: dict[Future, Order] = {}
    delivered: list[tuple[Future, Receipt]] = []
    sent: Future = None

    def ask(worker: Member) -> Future:
        order = session.order(worker, session.weights)
        gathering[order.receipt] = order
        return session.weights

    while not session.stopping:
        busy = {order.worker for order in gathering.values()}
        idle = {one: idle.get(one, batches) for one in session.workers() if one not in busy}
        # If one batch takes all that is being gathered, no newer weights will come before it.
        # Asking ahead then adds no lag, and spares each worker a wait for the driver.
        last_weights = not session.backlog and len(gathering) + len(delivered) <= shipments
        if overlap and last_weights and session.weights is not sent:
            for worker in busy:
                sent = ask(worker)
        for worker, place in sorted(idle.items(), key=lambda pair: pair[1]):
            reached = place <= batches - session.backlog + 1
            needed = not session.backlog and len(gathering) + len(delivered) < shipments
            if reached if overlap else needed:
                sent = ask(worker)
                del idle[worker]
        if (done := session.wait(list(gathering))) is None:
            continue
        order = gathering.pop(done)
        if (receipt := session.receive(order)) is None:
            continue
        # In the usual course of things, every other worker delivers once in the meantime.
        usual_lag = len(session.crew.ready) // shipments
        if max_lag is None or session.tally.version - receipt.version <= usual_lag + max_lag:
            delivered.append((order.shipment, receipt))
        else:
            session.warn_once(
                "Shipments from a slow worker are dropped, and not counted, as their weights are "
                "too old. Raise `max_lag` to learn from them."
            )
        if len(delivered) == shipments:
            session.learn(delivered)
            batches, delivered = batches + 1, []
            session.wait([], timeout=0)  # takes in the weights, if they are ready
