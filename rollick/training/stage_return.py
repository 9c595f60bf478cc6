"""The return that a stage with a `window` waits for, measured as ML-Agents' lessons measure it."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean

from rollick.config.env_schema import Stage
from rollout.episodes import Episode

# With `smoothing`, each step keeps this share of the value before. Nothing is left after SETTLED.
KEPT, SETTLED = 0.25, 30


class StageReturn:
    """For one track. `value` begins at 0 and lasts from stage to stage. Once it has met the stage's
    `until`, it stays.
    """

    def __init__(self, stage: Stage) -> None:
        self.value = 0.0
        self.begin(stage)

    def begin(self, stage: Stage) -> None:
        """Forgets the episodes so far."""
        self._stage, self._returns, self._count = stage, deque[float](maxlen=stage.window), 0
        self.key, self.is_met = stage.windowed, False

    def add(self, episodes: Sequence[Episode]) -> None:
        """Those of one rollout, in the order of their ends. The last mean is taken to last."""
        if self.key is None:
            return
        group = self.key.rpartition("/")[0]
        own = [one for one in episodes if not group or one.group == group]
        for episode, following in zip_longest(own, own[1:]):
            self._returns.append(episode.own_return)
            self._count += 1
            steps = _end(following) - _end(episode) if following else math.inf
            if steps > 0 and self._count >= self._stage.min_episodes:
                self._hold(fmean(self._returns), int(min(steps, SETTLED)))

    def _hold(self, mean: float, steps: int) -> None:
        kept = KEPT if self._stage.smoothing else 0.0
        for _ in range(steps if kept else 1):
            if self.key and not self.is_met:
                self.value = mean + kept * (self.value - mean)
                self.is_met = self.value >= self._stage.until[self.key]


def _end(episode: Episode) -> int:
    """On its tracker's clock. A Unity scene's tracker notes an episode only when it ends."""
    return episode.began + (episode.length if episode.shared is None else 0)
