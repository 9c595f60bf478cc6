"""Counts the steps that each agent has taken in its episode."""

from typing import Any

import numpy as np
from torch import Tensor

from rollout.batch import Rollout


def on_host(array: Any) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, Tensor) else array


def count_steps(start: np.ndarray | int, first: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The clock of each row, `[T + 1, ...]` as `first` is. Row 0 has `start`, or 0 if first."""
    total = np.empty(first.shape, np.int32)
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
            start = 0 if clock is None else clock[-1]
            clock = count_steps(start, on_host(batch.first), on_host(batch.live))
            self._last[key] = rollout.serial, clock
        return clock
