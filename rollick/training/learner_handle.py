"""The driver's handle on the learner: its actor, and the batches that it has yet to finish."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from policies.errors import RunError
from rollick.runtime import Future, Lost, Runtime
from rollick.store.checkpoints import Checkpoint
from rollick.training.metrics import Metrics
from rollick.training.reporting import Notices

MOST_LOSSES_PER_CHECKPOINT = 6


class PendingBatch(NamedTuple):
    """A batch that the learner has been sent. It has `statistics` if it gets a line of metrics."""

    weights: Future
    report: Future
    statistics: Future | None


class LearnerHandle:
    """What the learner reports goes into `metrics`. `weights` are the newest that are ready."""

    def __init__(
        self,
        runtime: Runtime,
        build: Callable[[Mapping[str, Any] | None], Any],
        metrics: Metrics,
        notices: Notices,
    ) -> None:
        """`build(state)` makes a learner."""
        self._runtime, self._build, self._metrics, self._notices = runtime, build, metrics, notices
        self.pending: deque[PendingBatch] = deque()
        self.losses_since_save = 0

    def start(self, checkpoint: Checkpoint | None) -> None:
        build = partial(self._build, checkpoint.learner if checkpoint else None)
        self.actor, self.built = self._runtime.start("learner", build)

    def synchronize(self) -> None:
        """Takes over the learner's counters and weights, once it is built."""
        self._runtime.get(self.built)
        report = self.ask("standing")
        self._notices.log(report.notices)
        self.weights = self._runtime.call(self.actor, "weights")
        self._metrics.stand_at(report)

    def count_loss(self, error: Lost) -> None:
        """Ends the run if the learner has been lost too often with no checkpoint in between."""
        self.losses_since_save += 1
        if self.losses_since_save > MOST_LOSSES_PER_CHECKPOINT:
            raise RunError(
                f"The learner was lost {self.losses_since_save} times since the last checkpoint. "
                f"It may be running out of memory. Ray says: {error}"
            ) from None

    def ask(self, method: str) -> Any:
        """Calls a method of the learner, and waits for its result."""
        return self._runtime.get(self._runtime.call(self.actor, method))

    def send_batch(self, rollouts: Sequence[Future]) -> Future:
        """Returns the future of the weights that follow this batch."""
        weights, report = self._runtime.call_pair(self.actor, "learn", *rollouts)
        gets_line = self._metrics.count_batch()
        statistics = self._runtime.call(self.actor, "statistics") if gets_line else None
        self.pending.append(PendingBatch(weights, report, statistics))
        return weights

    def receive_report(self) -> bool:
        """Takes in the oldest batch's report, and says whether it gets a line of metrics."""
        batch = self.pending.popleft()
        self._metrics.add_report(report := self._runtime.get(batch.report))
        self._notices.log(report.notices)
        self.weights = batch.weights
        if batch.statistics is not None:
            self._metrics.statistics.pool(self._runtime.get(batch.statistics))
        return batch.statistics is not None
