"""A team task in which one agent must die for the others to win.

rollick train poca examples/dungeon.py:Dungeon --steps 200000
"""

import random

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

SIZE, TIME_LIMIT = 5, 20
MOVES = (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)


class Dungeon(ParallelEnv):
    """The door opens when a knight steps on the dragon. Both die, and that knight is paid -0.2.

    When a knight reaches the open door, each that is still alive is paid 1. A knight sees where the
    dragon and the door are, and whether the dragon lives.
    """

    possible_agents = ("knight_0", "knight_1", "knight_2")
    observations, actions = spaces.Box(-SIZE, SIZE, (5,), np.float32), spaces.Discrete(len(MOVES))

    def __init__(self):
        self.rng = random.Random()

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng.seed(seed)
        self.agents, self.time, self.is_open = list(self.possible_agents), 0, False
        cells = [divmod(cell, SIZE) for cell in self.rng.sample(range(SIZE**2), 5)]
        self.dragon, self.door = cells[:2]
        self.places = dict(zip(self.agents, cells[2:], strict=True))
        return {agent: self.observe(agent) for agent in self.agents}, {}

    def step(self, actions):
        rewards, ended, escaped = dict.fromkeys(actions, 0.0), dict.fromkeys(actions, False), False
        for agent, action in actions.items():
            (x, y), (right, up) = self.places[agent], MOVES[action]
            place = min(max(x + right, 0), SIZE - 1), min(max(y + up, 0), SIZE - 1)
            self.places[agent] = place
            escaped |= self.is_open and place == self.door
            if place == self.dragon and not self.is_open:
                self.is_open, rewards[agent], ended[agent] = True, -0.2, True
                self.agents.remove(agent)
        if escaped:
            rewards |= dict.fromkeys(self.agents, 1.0)
            ended = dict.fromkeys(actions, True)
        self.time += 1
        cut = dict.fromkeys(actions, self.time == TIME_LIMIT)
        if escaped or self.time == TIME_LIMIT:
            self.agents = []
        obs = {agent: self.observe(agent) for agent in actions}
        return obs, rewards, ended, cut, {agent: {"escaped": escaped} for agent in actions}

    def observe(self, agent):
        (x, y), dragon, door = self.places[agent], self.dragon, self.door
        seen = dragon[0] - x, dragon[1] - y, door[0] - x, door[1] - y, self.is_open
        return np.array(seen, np.float32)
