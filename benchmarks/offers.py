"""A cheap task whose observation is a set of 24 rows, one of which is picked at each step."""

import gymnasium
import numpy as np

ROWS, STEPS = 24, 32


class Offers(gymnasium.Env):
    """An offer is a price, a quantity, a cost and a number that means nothing.

    Picking one pays its profit, and a new offer takes its row.
    """

    observation_space = gymnasium.spaces.Box(0, 1, (ROWS, 4))
    action_space = gymnasium.spaces.Discrete(ROWS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offers, self.time = self.np_random.random((ROWS, 4), np.float32), 0
        return self.offers.copy(), {}

    def step(self, action):
        price, quantity, cost, _ = self.offers[action].tolist()
        self.offers[action] = self.np_random.random(4, np.float32)
        self.time += 1
        return self.offers.copy(), price * quantity - cost, False, self.time == STEPS, {}
