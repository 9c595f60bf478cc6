"""Two against two on a grid, and a scripted team to play against.

rollick train poca examples/skirmish.py:Skirmish --set self_play=true --out runs/skirmish
rollick eval runs/skirmish --opponent examples/skirmish.py:charge --episodes 1000
"""

import random

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

SIZE, REACH, HEALTH, TIME_LIMIT = 6, 2, 3, 25
MOVES = (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)
RED, BLUE = ("red_0", "red_1"), ("blue_0", "blue_1")
# Each agent's friend, and then its enemies.
OTHERS = {
    agent: (side[1 - number], *enemies)
    for side, enemies in ((RED, BLUE), (BLUE, RED))
    for number, agent in enumerate(side)
}


class Skirmish(ParallelEnv):
    """An agent moves, or shoots at an enemy. It hits one that is within two cells after its move.

    A hit pays the shooter 1 and its target -1, so the team with more health left wins. An agent
    sees its place and health, and of each other one the offset, the health, and if it is in reach.
    """

    possible_agents = RED + BLUE
    observations = spaces.Box(-SIZE, SIZE, (15,), np.float32)
    actions = spaces.Discrete(len(MOVES) + 2)

    def __init__(self):
        self.rng = random.Random()

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng.seed(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.health = dict.fromkeys(self.agents, HEALTH)
        self.places = {agent: divmod(self.rng.randrange(SIZE**2), SIZE) for agent in self.agents}
        return {agent: self.observe(agent) for agent in self.agents}, {}

    def step(self, actions):
        rewards, targets = dict.fromkeys(actions, 0.0), {}
        for agent, action in actions.items():
            if action < len(MOVES):
                (x, y), (right, up) = self.places[agent], MOVES[action]
                self.places[agent] = min(max(x + right, 0), SIZE - 1), min(max(y + up, 0), SIZE - 1)
            else:
                targets[agent] = OTHERS[agent][1 + action - len(MOVES)]
        for agent, target in targets.items():
            *_, is_in_reach = self.sees(agent, target)
            if is_in_reach:
                self.health[target] -= 1
                rewards[agent] += 1
                rewards[target] -= 1
        self.time += 1
        is_won = not all(any(self.health[agent] for agent in side) for side in (RED, BLUE))
        ended = {agent: is_won or not self.health[agent] for agent in actions}
        cut = dict.fromkeys(actions, self.time == TIME_LIMIT)
        self.agents = [agent for agent in actions if not (ended[agent] or cut[agent])]
        return {agent: self.observe(agent) for agent in actions}, rewards, ended, cut, {}

    def sees(self, agent, other):
        if not self.health[other]:
            return 0, 0, 0, False
        (x, y), (other_x, other_y) = self.places[agent], self.places[other]
        right, up = other_x - x, other_y - y
        return right, up, self.health[other], abs(right) + abs(up) <= REACH

    def observe(self, agent):
        seen = [*self.places[agent], self.health[agent]]
        for other in OTHERS[agent]:
            seen += self.sees(agent, other)
        return np.array(seen, np.float32)


def charge(obs):
    """Walks up to the nearest enemy, and shoots at it."""
    enemies = enumerate(obs[7:].reshape(2, 4).tolist())
    alive = [(abs(x) + abs(y), number, x, y) for number, (x, y, health, _) in enemies if health]
    distance, number, x, y = min(alive)
    if distance <= REACH:
        return len(MOVES) + number
    return MOVES.index((np.sign(x), 0) if abs(x) > abs(y) else (0, np.sign(y)))
