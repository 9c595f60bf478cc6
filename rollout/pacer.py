"""Takes a worker's place in a run that has no environment."""

import numpy as np

from policies.config import Weights
from rollout.batch import MultiAgentBatch, Rollout
from rollout.episodes import RolloutStats

# So many gradient steps are asked for at a time.
STEPS_AT_ONCE = 64


class Pacer:
    """Its rollouts hold nothing, and only count steps, from `start` up to `total`."""

    def __init__(self, start: int, total: int) -> None:
        self._left, self._serial = total - start, 0

    def collect(
        self, weights: Weights, rank: tuple[int, int] = (0, 1)
    ) -> tuple[Rollout, RolloutStats]:
        steps = self._left if 0 < self._left < STEPS_AT_ONCE else STEPS_AT_ONCE
        self._left, self._serial = self._left - steps, self._serial + 1
        rows = MultiAgentBatch({}, {}, np.zeros((1, 1), bool), np.zeros((1, 1), bool))
        rollout = Rollout(rows, steps, weights.version, (), self._serial)
        return rollout, RolloutStats(steps, weights.version, [], {}, [])

    def call_deferred(self, method: str, *args: object) -> None:
        """Does nothing, because there is no exploration or environment to change."""

    def call_envs(self, call: object, keep: bool) -> list[object]:
        return []

    def close(self) -> None:
        """Does nothing, because it holds nothing."""
