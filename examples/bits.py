"""Flip bits until they match a goal (Andrychowicz et al. 2017). Random play never gets there.

rollick train dqn examples/bits.py:Bits --set her=true --steps 300000
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Bits(gymnasium.Env):
    """`her` needs the two goals in the observation, and `compute_reward`."""

    def __init__(self, bits=20):
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(bits), desired_goal=spaces.MultiBinary(bits)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.time += 1
        reached = bool(self.compute_terminated(self.state, self.goal, {}))
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.look(), reward, reached, self.time == self.bits, {"is_success": reached}

    def look(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)
