"""Counts the steps that each agent has taken in its episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rollout.batch import Rollout

# From here on, a loop over the rows is faster than numpy's accumulation down the columns.
MANY_COLUMNS = 256


def on_host(array: Any) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, Tensor) else array


def count_steps(start: np.ndarray | int, first: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The clock of each row, `[T + 1, ...]` as `first` is. Row 0 has `start`, or 0 if first."""
    total = np.empty(first.shape, np.int32)
    if first[0].size >= MANY_COLUMNS:
        total[0] = start * ~first[0]
        for row in range(1, len(first)):
            total[row] = (total[row - 1] + live[row - 1]) * ~first[row]
        return total
    total[0], total[1:] = start, live
    total = total.cumsum(0, np.int32)
    return total - np.maximum.accumulate(total * first)


class RolloutClocks:
    """Carries each worker's counts from one of its rollouts to the next."""

    def __init__(self) -> None:
        self._ends: dict[tuple[Any, str], np.ndarray] = {}
        self._last_batch: dict[str, dict[tuple[Any, int], np.ndarray]] = {}

    def of(self, rollouts: Sequence[Rollout], group: str) -> list[np.ndarray]:
        """`[T + 1, B, A]` for each rollout of a batch. The last batch may be asked for again."""
        known, clocks = self._last_batch.get(group, {}), {}
        for rollout in rollouts:
            key = rollout.source, rollout.serial
            clocks[key] = known[key] if key in known else self._count(rollout, group)
        self._last_batch[group] = clocks
        return [clocks[rollout.source, rollout.serial] for rollout in rollouts]

    def _count(self, rollout: Rollout, group: str) -> np.ndarray:
        batch, key = rollout.rows.groups[group], (rollout.source, group)
        start = np.zeros(batch.first.shape[1:], np.int32)
        if (end := self._ends.get(key)) is not None:  # it may have more columns than the last
            start[: len(end)] = end
        clock = count_steps(start, on_host(batch.first), on_host(batch.live))
        self._ends[key] = clock[-1]
        return clock
