"""A sparse task for a curriculum: rollick train examples/lock.yaml"""

import gymnasium
import numpy as np
from gymnasium import spaces

DIALS, DIGITS = 12, 4


class Lock(gymnasium.Env):
    """Pays 1 for setting the last `dials` of a lock in turn. A wrong digit ends the episode.

    The agent sees which dial is next. By chance, it opens all twelve once in 17 million tries.
    """

    observation_space, action_space = spaces.Discrete(DIALS + 1), spaces.Discrete(DIGITS)

    def __init__(self, dials=DIALS):
        self.dials, self.code = dials, np.random.default_rng(0).integers(DIGITS, size=DIALS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dial = DIALS - self.dials
        return self.dial, {}

    def step(self, action):
        right = bool(action == self.code[self.dial])
        self.dial += right
        opened = self.dial == DIALS
        return self.dial, float(opened), opened or not right, False, {}
