"""Writes one group's steps into a Batch."""

import numpy as np

from rollout.actor import Choice, Past
from rollout.batch import Batch, map_arrays
from rollout.ticks import Seen


def blank_batch(unroll: int, seen: Seen, past: Past) -> Batch:
    """Rows `[T(+1), N, ...]` that are not live, with masks that allow everything."""

    def rows(like: np.ndarray, count: int = unroll) -> np.ndarray:
        return np.zeros((count, *like.shape), like.dtype)

    parts = past.continuous.shape[1] + past.discrete.shape[1]
    return Batch(
        obs={name: rows(part, unroll + 1) for name, part in seen.obs.items()},
        mask=None if seen.mask is None else ~rows(seen.mask, unroll + 1),
        first=rows(seen.first, unroll + 1),
        live=rows(seen.live),
        continuous=rows(past.continuous),
        discrete=rows(past.discrete),
        log_prob=np.zeros((unroll, len(seen.live), parts), np.float32),
        reward=rows(seen.reward),
        terminated=rows(seen.terminated),
        memory=past.memory[None].copy(),
        previous_continuous=past.continuous[None].copy(),
        previous_discrete=past.discrete[None].copy(),
    )


def by_environment(batch: Batch, envs: int) -> Batch:
    """`[T, N, ...]` as `[T, B, A, ...]`."""
    return map_arrays(lambda a: a.reshape(len(a), envs, a.shape[1] // envs, *a.shape[2:]), batch)


class Tape:
    """For agents that step together: every step is one row of every column."""

    def __init__(self, unroll: int) -> None:
        self.unroll = unroll

    def start(self, seen: Seen, past: Past) -> None:
        self.batch, self.row = blank_batch(self.unroll, seen, past), 0
        self._observe(seen)

    def write(self, before: Seen, past: Past, choice: Choice, after: Seen) -> None:
        """One step: what was seen and remembered, what was chosen, and what came of it."""
        batch, row = self.batch, self.row
        batch.live[row] = before.live
        batch.continuous[row] = choice.continuous
        batch.discrete[row] = choice.discrete
        if choice.log_prob is not None:
            batch.log_prob[row] = choice.log_prob
        batch.reward[row] = after.reward
        batch.terminated[row] = after.terminated
        self.row += 1
        self._observe(after)

    def _observe(self, seen: Seen) -> None:
        for name, part in seen.obs.items():
            self.batch.obs[name][self.row] = part
        if self.batch.mask is not None:
            self.batch.mask[self.row] = seen.mask
        self.batch.first[self.row] = seen.first

    @property
    def full(self) -> bool:
        return self.row == self.unroll
