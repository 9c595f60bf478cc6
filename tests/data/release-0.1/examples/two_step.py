"""The two-step game of the QMIX paper (Rashid et al. 2018), as a PettingZoo parallel environment.

    rollick train qmix examples/two_step.py:TwoStep --steps 20000 --set epsilon_end=1 --set n_step=1

The first agent's first action picks the game for the second step. One always pays 7. The other
pays 8 if both agents take action 1, and at most 1 otherwise. Under random play a sum of values
cannot see that 8, so VDN settles for 7, and QMIX finds it.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

PAYOFFS = {1: [[7, 7], [7, 7]], 2: [[0, 1], [1, 8]]}


class TwoStep(ParallelEnv):
    def __init__(self):
        self.possible_agents = ["first", "second"]
        self.state_space = spaces.Discrete(3)

    def observation_space(self, agent):
        return self.state_space

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.int64(self.game)

    def reset(self, seed=None, options=None):
        self.agents, self.game = list(self.possible_agents), 0
        return self._each(self.game), self._each({})

    def step(self, actions):
        over, reward = self.game > 0, 0
        if over:
            reward, self.agents = PAYOFFS[self.game][actions["first"]][actions["second"]], []
        else:
            self.game = 1 + actions["first"]
        return tuple(map(self._each, (self.game, reward, over, False, {})))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)
