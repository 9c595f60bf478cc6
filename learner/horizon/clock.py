"""Counts the steps that each agent has taken in its episode."""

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
        self._last: dict[tuple[Any, str], tuple[int, np.ndarray]] = {}

    def of(self, rollout: Rollout, group: str) -> np.ndarray:
        """`[T + 1, B, A]`"""
        batch, key = rollout.rows.groups[group], (rollout.source, group)
        serial, clock = self._last.get(key, (None, None))
        if clock is None or serial != rollout.serial:
            start = np.zeros(batch.first.shape[1:], np.int32)
            if clock is not None:  # a rollout may have more columns than the one before
                start[: clock.shape[1]] = clock[-1]
            clock = count_steps(start, on_host(batch.first), on_host(batch.live))
            self._last[key] = rollout.serial, clock
        return clock
