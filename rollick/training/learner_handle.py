"""The driver's handle on the learners: their actors, and the batches that they have yet to finish.

Every learner gets every batch, and takes its share of it. The first one speaks for all.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from learner.report import Report
from policies.errors import RunError, UsageError
from rollick.config.schema import Settings
from rollick.runtime import POLL_S, Future, Lost, Runtime
from rollick.store.checkpoints import Checkpoint
from rollick.training.metrics import Metrics
from rollick.training.reporting import Notices

MOST_LOSSES_PER_CHECKPOINT = 6


class PendingBatch(NamedTuple):
    """A batch that has been sent. It has `statistics` if it gets a line of metrics."""

    weights: Future
    reports: Sequence[Future]
    statistics: Sequence[Future]


class LearnerHandle:
    """What the learners report goes into `metrics`. `weights` are the newest that are ready."""

    def __init__(
        self,
        runtime: Runtime,
        build: Callable[[Mapping[str, Any] | None, int], Any],
        settings: Settings,
        metrics: Metrics,
        notices: Notices,
    ) -> None:
        """`build(state, rank)` makes a learner."""
        self._runtime, self._build, self._metrics, self._notices = runtime, build, metrics, notices
        self._count, self._timeout_s = settings.learners, settings.wait_timeout_s
        self.pending: deque[PendingBatch] = deque()
        self.losses_since_save = 0

    def start(self, checkpoint: Checkpoint | None) -> None:
        self.actors, self.built = [], []
        for rank in range(self._count):
            state = _state_for(checkpoint.learner, rank, self._count) if checkpoint else None
            actor, built = self._runtime.start("learner", partial(self._build, state, rank))
            self.actors.append(actor)
            self.built.append(built)
        self._joined = self._count == 1
        # Once one of several has failed, the others may wait for it for ever.
        self.group_failure: Exception | None = None

    def stop(self) -> None:
        for actor in self.actors:
            self._runtime.stop(actor)

    def forget_batches(self, cause: Lost) -> None:
        """Of several learners, some may have had a batch that others lost."""
        if self.pending and self._count > 1:
            self.group_failure = self.group_failure or cause
        self.pending.clear()

    def unbuilt(self) -> list[Future]:
        return [built for built in self.built if not self._runtime.wait([built], 0)]

    def synchronize(self) -> None:
        """Takes over the learner's counters and weights, once it is built."""
        if self.group_failure:
            raise self.group_failure
        self._gather(self.built)
        if not self._joined:
            self._join()
        self.stand_at_learner()
        self.weights = self._runtime.call(self.actors[0], "weights")

    def stand_at_learner(self) -> None:
        reports = self._ask_all("status")
        self._notices.log(notice for report in reports for notice in report.notices)
        self._metrics.stand_at(reports[0])

    def _join(self) -> None:
        if len(backends := set(self._ask_all("computes_with"))) > 1:
            raise UsageError(
                f"The learners must compute alike, and have {' and '.join(sorted(backends))}. "
                "Install Rollick in the same way on every node, or set `device` and `backend`."
            )
        (address,) = self._gather([self._runtime.call(self.actors[0], "listen")])
        self._ask_all("join", address)
        self._joined = True

    def count_loss(self, error: Lost) -> None:
        """Ends the run if the learner has been lost too often with no checkpoint in between."""
        self.losses_since_save += 1
        if self.losses_since_save > MOST_LOSSES_PER_CHECKPOINT:
            raise RunError(
                f"The learner was lost {self.losses_since_save} times since the last checkpoint. "
                f"It may be running out of memory. Ray says: {error}"
            ) from None

    def state(self) -> dict[str, Any]:
        """The first learner's state, with every learner's part of the replay."""
        first, *others = self.actors
        futures = [self._runtime.call(first, "state")]
        state, *parts = self._gather(futures + [self._runtime.call(a, "replay") for a in others])
        if others and "replay" in state["algorithm"]:
            state["algorithm"]["replay"] = {"parts": [state["algorithm"]["replay"], *parts]}
        return state

    def replay(self) -> dict[str, Any]:
        parts = self._ask_all("replay")
        return {"parts": parts} if self._count > 1 else parts[0]

    def replay_bytes(self) -> int:
        return sum(self._ask_all("replay_bytes"))

    def clear_replay(self, env_version: int) -> None:
        for actor in self.actors:
            self._runtime.call(actor, "clear_replay", env_version)

    def model_arrays(self) -> dict[str, Any]:
        return self._gather([self._runtime.call(self.actors[0], "model_arrays")])[0]

    def configure(self, changes: Mapping[str, Any]) -> None:
        """It holds for the batches that are sent after this."""
        for actor in self.actors if changes else ():
            self._runtime.call(actor, "configure", changes)

    def pool_statistics(self) -> None:
        for means in self._ask_all("statistics"):
            self._metrics.statistics.pool(means)

    def announce(self, rollout: Future) -> None:
        if self._count == 1:
            self._runtime.announce(self.actors[0], rollout)

    def send_batch(self, rollouts: Sequence[Future]) -> Future:
        """Returns the future of the weights that follow this batch."""
        first, *others = self.actors
        weights, report = self._runtime.call_pair(first, "learn", *rollouts)
        reports = [report, *(self._runtime.call(one, "learn_share", *rollouts) for one in others)]
        asked = self.actors if self._metrics.count_batch() else []
        statistics = [self._runtime.call(actor, "statistics") for actor in asked]
        self.pending.append(PendingBatch(weights, reports, statistics))
        return weights

    def receive_report(self) -> bool:
        """Takes in the oldest batch's report, and says whether it gets a line of metrics."""
        batch = self.pending.popleft()
        reports: list[Report] = self._gather(batch.reports)
        self._metrics.add_report(reports[0])
        self._notices.log(notice for report in reports for notice in report.notices)
        self.weights = batch.weights
        for means in (*(one.statistics for one in reports[1:]), *self._gather(batch.statistics)):
            self._metrics.statistics.pool(means)
        return bool(batch.statistics)

    def _ask_all(self, method: str, *args: Any) -> list[Any]:
        return self._gather([self._runtime.call(actor, method, *args) for actor in self.actors])

    def _gather(self, futures: Sequence[Future]) -> list[Any]:
        """Raises at the first failure, whichever learner has it."""
        if self._count == 1:
            return [self._runtime.get(future) for future in futures]
        values: dict[Future, Any] = {}
        deadline = math.inf
        try:
            while waiting := [future for future in futures if future not in values]:
                if (done := self._runtime.wait(waiting, POLL_S)) is not None:
                    values[done] = self._runtime.get(done)
                    deadline = time.monotonic() + self._timeout_s
                elif time.monotonic() > deadline:
                    raise Lost("One learner is `wait_timeout_s` behind the others.")
        except Exception as error:
            self.group_failure = error
            raise
        return [values[future] for future in futures]


def _state_for(state: dict[str, Any], rank: int, count: int) -> dict[str, Any]:
    """Leaves out the others' parts of the replay, unless they are to be dealt out again."""
    parts = state["algorithm"].get("replay", {}).get("parts", ())
    if len(parts) != count:
        return state
    own = {"parts": [part if index == rank else None for index, part in enumerate(parts)]}
    return state | {"algorithm": state["algorithm"] | {"replay": own}}
