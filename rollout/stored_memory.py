"""The agents' memory in the rows that may open a batch. The learner needs it in no others."""

from typing import Any

import numpy as np

from rollout.arrays import arange, where, widened, zeros
from rollout.batch import Array


class StoredMemory:
    """Slot 0 has the memory before row 0, and slot `k` that of a column's latest row among the
    `k`-th `unroll` rows after it. So its size does not grow with `unroll`.
    """

    def __init__(self, memory: Array, unroll: int, room: int) -> None:
        """`memory [N, M]` is that of row 0, in a buffer of `room` rows."""
        self.unroll = unroll
        self.slots = zeros(memory, self._slot_of(room - 1) + 1, *memory.shape)
        self.slots[0] = memory
        self._columns = arange(memory, len(memory))

    def _slot_of(self, row: Any) -> Any:
        return (row + self.unroll - 1) // self.unroll

    def write(self, at: Any, memory: Array, moved: Array | None) -> None:
        """The columns that `moved`, or else all, have opened the rows `at`."""
        slot = self._slot_of(at)
        cells = slot if type(slot) is int else (slot, self._columns)
        self.slots[cells] = memory if moved is None else where(moved, memory, self.slots[cells])

    def widen(self, count: int) -> None:
        self.slots, self._columns = widened(self.slots, count, axis=1), np.arange(count)

    def take(self, start: Any) -> Array:
        """`[1, N, M]` for row 0. Then the rows `start`, at most `unroll`, become the new row 0."""
        old, self.slots = self.slots, zeros(self.slots, *self.slots.shape)
        cells = self._slot_of(start), self._columns
        self.slots[0] = old[cells]
        self.slots[1:-1] = old[2:]
        return old[:1]
