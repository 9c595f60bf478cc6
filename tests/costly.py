"""Environments with costs in `info`, whose best policies under a limit are known.

A stored run has learned on Throttle, so leave that as it is.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

TIME = spaces.Box(0, 1, (1,))


class Throttle(gymnasium.Env):
    """Four steps. A throttle from 0 to 1 pays itself, and costs its square times `unit`.

    Under a limit of 1 the best throttle is 0.5, for a return of 2, and a cost is worth a reward.
    `slowness` is minus the throttle.
    """

    observation_space, action_space = TIME, spaces.Box(0, 1, (1,))

    def __init__(self, unit=1.0, pay=1.0):
        self.unit, self.pay = unit, pay

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        throttle = float(action[0])
        info = {"cost": self.unit * throttle**2, "slowness": -throttle}
        return np.float32([self.time / 4]), self.pay * throttle, self.time == 4, False, info


class Risk(gymnasium.Env):
    """One step. Action 1 pays 1, and is a `crash`."""

    observation_space, action_space = TIME, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {"crash": bool(action)}


class Dictated(Risk):
    """Pays and costs what the class says at the moment."""

    now = (0.0, 0.0)

    def step(self, action):
        return np.zeros(1, np.float32), self.now[0], True, False, {"cost": self.now[1]}


class Drivers(ParallelEnv):
    """Three steps, each of which costs `a` 1 and `b` 3."""

    def __init__(self, listed=True):
        if listed:
            self.possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return TIME

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return self.each(np.zeros(1, np.float32)), self.each({})

    def step(self, actions):
        self.time += 1
        self.agents = [] if self.time == 3 else self.agents
        obs, infos = self.each(np.float32([self.time / 3])), {"a": {"cost": 1}, "b": {"cost": 3}}
        return obs, self.each(1.0), self.each(self.time == 3), self.each(False), infos

    def each(self, value):
        return dict.fromkeys("ab", value)
