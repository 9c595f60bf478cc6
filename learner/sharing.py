"""Divides a batch's columns, one for each environment of each rollout, among the learners."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from rollout.batch import MultiAgentBatch, Rollout, map_arrays


@dataclass(frozen=True)
class Share:
    """That of learner `rank`, of `learners` in all."""

    rank: int = 0
    learners: int = 1

    def width(self, columns: int) -> int:
        """Every learner works on this many columns, so that all take the same steps."""
        return -(-columns // self.learners)

    def own(self, columns: int) -> range:
        """It is empty for some learners if there are fewer columns than learners."""
        return range(*((self.rank + end) * columns // self.learners for end in (0, 1)))

    def kept(self, columns: int) -> range:
        """What its replay stores. A learner with no column of its own copies another's."""
        own = self.own(columns)
        return own or range(own.start, own.start + 1)

    def padded(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Its own columns, and one that is not live if that is needed to reach `width`."""
        columns = len(names(rollouts))
        own = self.own(columns)
        padding = (
            _not_live(select(rollouts, range(1))[0]) if len(own) < self.width(columns) else None
        )
        return [*select(rollouts, own), *([padding] if padding else [])]


def names(rollouts: Sequence[Rollout]) -> list[tuple[Hashable, int]]:
    """Each column's environment, and its rollout's serial."""
    return [
        ((one.source, b), one.serial) for one in rollouts for b in range(one.rows.live.shape[1])
    ]


def select(rollouts: Sequence[Rollout], columns: range) -> list[Rollout]:
    """The pieces of the rollouts that hold these columns of their join."""
    pieces, offset = [], 0
    for one in rollouts:
        width = one.rows.live.shape[1]
        start, stop = max(columns.start - offset, 0), min(columns.stop - offset, width)
        if stop - start == width:
            pieces.append(one)
        elif start < stop:
            pieces.append(one._replace(rows=_columns(one.rows, slice(start, stop))))
        offset += width
    return pieces


def _columns(rows: MultiAgentBatch, columns: slice) -> MultiAgentBatch:
    return map_arrays(lambda array: array[:, columns].copy(), rows)


def _not_live(rollout: Rollout) -> Rollout:
    rows, blank = rollout.rows, np.zeros_like
    groups = {
        name: one._replace(live=blank(one.live), first=blank(one.first), reward=blank(one.reward))
        for name, one in rows.groups.items()
    }
    return rollout._replace(rows=rows._replace(groups=groups, live=blank(rows.live)))
