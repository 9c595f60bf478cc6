"""The two orders in which shipments flow from the workers to the learner.

The driver handles only futures and receipts here. Rows and weights pass from actor to actor.
"""

from collections import deque
from typing import Any

from rollick.runtime import Future, Handle
from rollick.session import Session

# The learner has one batch in hand and one waiting. Beyond that the workers wait.
LEARNER_BACKLOG = 2


def in_rounds(session: Session, shipments: int, overlap: bool) -> None:
    """Batch k + 1 is gathered with the weights from before batch k, or without overlap after it.

    Nothing depends on the clock, so a seed repeats. Each round is asked for as soon as its
    weights have a future, so no actor waits for the driver.
    """

    def gather(weights: Future) -> list[tuple[Future, Future]]:
        workers = session.workers
        return [session.collect(workers[i % len(workers)], weights) for i in range(shipments)]

    rounds = deque(gather(session.weights) for _ in range(1 + overlap))
    while True:
        delivered = []
        for shipment, receipt in rounds.popleft():
            while session.wait([receipt]) is None:
                if session.stopping:
                    return
            delivered.append((shipment, session.runtime.get(receipt)))
        weights = session.learn(delivered)
        if session.stopping:
            return
        rounds.append(gather(weights))


def as_they_arrive(session: Session, shipments: int, overlap: bool, max_lag: int | None) -> None:
    """Each worker goes on with the newest weights there are, so a slow one holds up nobody.

    A shipment that is over `max_lag` versions old is dropped.
    """
    idle = deque(session.workers)
    gathering: dict[Future, tuple[Handle, Future]] = {}
    delivered: list[tuple[Future, Any]] = []
    while not session.stopping:
        while idle and session.backlog < (LEARNER_BACKLOG if overlap else 1):
            if not overlap and len(gathering) + len(delivered) >= shipments:
                break
            worker = idle.popleft()
            shipment, receipt = session.collect(worker, session.weights)
            gathering[receipt] = worker, shipment
        if (done := session.wait(list(gathering))) is None:
            continue
        worker, shipment = gathering.pop(done)
        idle.append(worker)
        receipt = session.runtime.get(done)
        if max_lag is None or session.tally.version - receipt.version <= max_lag:
            delivered.append((shipment, receipt))
        if len(delivered) == shipments:
            session.learn(delivered)
            delivered = []
            session.wait([], timeout=0)  # takes in the weights, if they are ready
