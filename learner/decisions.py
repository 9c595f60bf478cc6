"""Batches that are measured in decisions, for agents whose rows are partly empty."""

import math
from collections.abc import Sequence

from rollout.batch import MultiAgentBatch, Rollout


def decisions_in(rows: MultiAgentBatch) -> int:
    return sum(int(batch.live.sum()) for batch in rows.groups.values())


class DecisionBatches:
    """Holds rollouts until they have about `size` decisions. `minibatch` counts decisions too."""

    def __init__(self, size: int, minibatch: int) -> None:
        self.size, self.minibatch = size, minibatch
        self._held: list[Rollout] = []
        self._decisions = 0
        self._minibatches = 1  # in an epoch of the last batch

    def add(self, rollouts: Sequence[Rollout]) -> tuple[Rollout, ...]:
        """The batch, unless as many decisions again would bring it nearer to `size`."""
        counts = [decisions_in(rollout.rows) for rollout in rollouts]
        self._held += [rollout for rollout, count in zip(rollouts, counts, strict=True) if count]
        self._decisions += sum(counts)
        if self._decisions + sum(counts) / 2 < self.size:
            return ()
        batch, self._minibatches = self._held, max(round(self._decisions / self.minibatch), 1)
        self._held, self._decisions = [], 0
        return tuple(batch)

    def minibatch_rows(self, rows: MultiAgentBatch, in_sequences: bool) -> int:
        """How many of the last batch's `rows` hold `minibatch` decisions, on average."""
        length, columns = rows.live.shape
        if in_sequences:
            return length * math.ceil(columns / self._minibatches)
        return math.ceil(length * columns / self._minibatches)
