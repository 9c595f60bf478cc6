"""The shortest round trip through random points. Each step picks the next one from a set."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Tours(gymnasium.Env):
    """Places are seen from where the traveller stands. The return is minus the tour's length."""

    def __init__(self, points=20):
        self.count = points - 1  # besides home
        self.observation_space = spaces.Dict(
            points=spaces.Box(-1, 1, (self.count, 2)),
            unvisited=spaces.MultiBinary(self.count),
            home=spaces.Box(-1, 1, (2,)),
        )
        self.action_space = spaces.Discrete(self.count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.home = self.here = self.np_random.random(2, np.float32)
        self.points = self.np_random.random((self.count, 2), np.float32)
        self.unvisited = np.ones(self.count, np.int8)
        return self.observe()

    def step(self, action):
        distance = np.hypot(*self.points[action] - self.here)
        self.here, self.unvisited[action] = self.points[action], 0
        if done := not self.unvisited.any():
            distance += np.hypot(*self.home - self.here)
        obs, info = self.observe()
        return obs, -float(distance), done, False, info

    def observe(self):
        seen = {"points": self.points - self.here, "home": self.home - self.here}
        return seen | {"unvisited": self.unvisited}, {"action_mask": self.unvisited}


def nearest_neighbour(obs, mask):
    return int(np.where(mask, np.hypot(*obs["points"].T), np.inf).argmin())
