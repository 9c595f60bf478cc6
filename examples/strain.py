"""Pendulum, whose motor is strained by more than three quarters of its torque."""

import gymnasium


class Strain(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"strain": abs(action[0]) > 1.5}
