"""The environment of the stored run `run-2/tagged`."""

import enum
from dataclasses import dataclass

import gymnasium
import numpy as np
from gymnasium import spaces


class Ground(enum.Enum):
    FIRM = 0
    ICY = 1


@dataclass
class Rules:
    ground: Ground
    longest: int


class Walk(gymnasium.Env):
    """It fails unless every argument has the type that the run was given."""

    observation_space = spaces.Box(-20, 20, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, goal, rules, costs):
        assert (goal, rules, costs.dtype) == ((2, 0), Rules(Ground.ICY, 6), np.float32)
        self.goal, self.rules, self.costs = goal, rules, costs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.time = int(self.np_random.integers(-2, 2)), 0
        return np.float32([self.at, self.time]), {}

    def step(self, action):
        self.at, self.time = self.at + 2 * action - 1, self.time + 1
        there, late = (self.at, 0) == self.goal, self.time == self.rules.longest
        return np.float32([self.at, self.time]), there - self.costs[action], there, late, {}
