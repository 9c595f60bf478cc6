"""Tasks with known answers for what a run finds out by itself, and scripts to start from."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Dose(gymnasium.Env):
    """One step, which shows a need from 0.01 to 0.03, and costs the distance from it."""

    observation_space = spaces.Box(0, 1, (1,))
    taken = 0

    def __init__(self, high=30.0):
        self.action_space = spaces.Box(0, high, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.need = np.float32(self.np_random.uniform(0.01, 0.03, 1))
        return self.need, {}

    def step(self, action):
        Dose.taken += 1
        return self.need, -abs(float(action[0] - self.need[0])), True, False, {}


def too_little(obs):
    """Its mean return in `Dose` is -0.004."""
    return 0.8 * obs


class Offers(gymnasium.Env):
    """One step, which pays the first feature of the chosen row, or for row 0 `bonus` more.

    One row is all zeros, and the others pay less than that if `low` is negative.
    """

    def __init__(self, rows=12, further=1, bonus=0.0, low=0.0):
        self.observation_space = spaces.Box(-1, 1, (rows, 3))
        self.action_space, self.bonus, self.low = spaces.Discrete(rows + further), bonus, low

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        table = self.np_random.uniform(self.low, self.low + 1, self.observation_space.shape)
        self.table = np.float32(table)
        self.table[self.np_random.integers(len(table))] = 0
        return self.table, {}

    def step(self, action):
        paid = self.table[action, 0] if action < len(self.table) else self.low
        return self.table, float(paid + self.bonus * (action == 0)), True, False, {}


def best_offer(obs):
    return int(obs[:, 0].argmax())
