"""Notices a time limit that is reported as `terminated`, and that the observation does not show.

A critic then cannot tell the last step from the others, so its targets contradict each other.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from rollout.envs.base import TimeStep
from rollout.episodes import Episode

# This many episodes must end at the longest length, and this many times more than just before it.
EPISODES, PILE_UP = 10, 5


class HorizonWatch:
    """Sets `warning` once the mistake is certain enough.

    Call `add` after each step that ends an episode, and after every step while `steps_left`.

    It keeps the range of what was observed before the last action of the longest episodes. Then,
    for a while, it looks whether earlier observations differ from those. At other times it only
    counts episodes.
    """

    def __init__(self) -> None:
        self.warning: str | None = None
        self._lengths = Counter[int]()
        self._begin(0)

    def _begin(self, length: int) -> None:
        self._length, self._found, self.steps_left = length, 0, 0
        self._last, self._earlier = _Range(), _Range()
        self._mistakable = False

    @property
    def is_fixed(self) -> bool:
        """Whether episodes pile up at one length, where they are terminated."""
        nearly = self._lengths[self._length - 1] + self._lengths[self._length - 2]
        return self._found == EPISODES and self._lengths[self._length] >= PILE_UP * nearly

    def add(
        self, before: TimeStep, after: TimeStep, ended: Sequence[Episode], clock: np.ndarray
    ) -> None:
        """`clock [B]` is the steps of each episode up to `after`."""
        for episode in ended:
            self._lengths[episode.length] += 1
            if episode.length > self._length:
                self._begin(episode.length)
            if episode.length == self._length and self._found < EPISODES:
                self._add_last(before, after, episode.env)
        if self.steps_left and not self.warning:
            self.steps_left -= 1
            if (earlier := after.live & (clock < self._length - 1)).any():
                self._add_earlier(_features(after, earlier))

    def _add_last(self, before: TimeStep, after: TimeStep, env: int) -> None:
        if after.terminated[env]:
            self._found += 1
            self._last.add(_features(before, np.arange(len(before.live)) == env))
        if self._found == EPISODES and self.is_fixed:
            self.steps_left = (self._length + 1) * math.ceil(EPISODES / len(before.live))

    def _add_earlier(self, rows: np.ndarray) -> None:
        """The time shows in one entry that sets the last step apart, as a counter does, or in
        several that are always the same there, as a sine and a cosine are.
        """
        last, earlier = self._last, self._earlier
        earlier.add(rows)
        fixed = last.low == last.high
        self._mistakable |= bool((rows[:, fixed] == last.low[fixed]).all(1).any())
        is_apart = ((last.low > earlier.high) | (last.high < earlier.low)).any()
        if self._mistakable and not is_apart and self.is_fixed:
            which = "Every episode" if len(self._lengths) == 1 else "An episode that lasts"
            self.warning = (
                f"{which} ends with `terminated` at step {self._length}, and the observation does "
                "not show the time, so values cannot be learned well. If that is a time limit, "
                "return `truncated` instead. If the horizon is real, set `model.clock: true`, or "
                "put the step count in the observation."
            )


class _Range:
    def __init__(self) -> None:
        self.low: np.ndarray = np.array(np.inf)
        self.high: np.ndarray = np.array(-np.inf)

    def add(self, rows: np.ndarray) -> None:
        self.low = np.minimum(self.low, rows.min(0))
        self.high = np.maximum(self.high, rows.max(0))


def _features(time_step: TimeStep, envs: np.ndarray) -> np.ndarray:
    """All that the chosen `envs` show, one row each. Sums count too, as of the jobs done."""
    arrays = [
        array
        for group_step in time_step.groups.values()
        for array in (*group_step.obs.values(), group_step.mask)
    ]
    rows = [
        a.reshape(len(envs), -1)[envs]
        for a in (*arrays, *time_step.state.values())
        if a is not None
    ]
    sums = [part.sum(1, dtype=np.float64, keepdims=True) for part in rows]
    return np.concatenate([*rows, *sums], axis=1)
