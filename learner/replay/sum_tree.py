"""Draws items in proportion to their priority."""

import numpy as np

# A wide tree is shallow, so a draw costs a few array operations whatever the number of items.
FANOUT = 16


class SumTree:
    """Sums are recomputed from their children and never adjusted, so errors do not build up."""

    def __init__(self, size: int) -> None:
        self.levels = []
        while True:
            size = -(-size // FANOUT)
            self.levels.append(np.zeros((size, FANOUT)))
            if size == 1:
                break
        self.leaves = self.levels[0].reshape(-1)

    def set(self, items: np.ndarray, priorities: np.ndarray) -> None:
        """Priorities are finite and at least 0. An item at 0 is never drawn."""
        self.leaves[items] = priorities
        for level, above in zip(self.levels, self.levels[1:], strict=False):
            items = np.unique(items // FANOUT)
            above.reshape(-1)[items] = level[items].sum(1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        items = np.zeros(count, dtype=np.int64)
        for level in reversed(self.levels):
            sums = level.take(items, axis=0).cumsum(1)
            # In (0, total], so the first child to reach it is never an empty one.
            point = (1 - rng.random((count, 1))) * sums[:, -1:]
            items = items * FANOUT + (sums >= point).argmax(1)
        return items
