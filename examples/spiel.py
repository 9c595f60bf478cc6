"""Any game of OpenSpiel, on PettingZoo's turn-based protocol. It needs `pip install open-spiel`.

rollick train nashpg examples/spiel.py:Game --set env_args.name=leduc_poker --steps 1800000
"""

import random

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv


class Game(AECEnv):
    """`name` may have parameters, as in "kuhn_poker(players=3)".

    A player sees all that it has seen and done so far, if the game has a tensor of that. Players
    that move at the same time take turns here, and are not shown each other's move.
    """

    def __init__(self, name="kuhn_poker"):
        self.game, self.rng = pyspiel.load_game_as_turn_based(name), random.Random()
        self.possible_agents = [f"player_{n}" for n in range(self.game.num_players())]
        self.recalls = self.game.get_type().provides_information_state_tensor
        size = (
            self.game.information_state_tensor_size()
            if self.recalls
            else self.game.observation_tensor_size()
        )
        self.actions = spaces.Discrete(self.game.num_distinct_actions())
        self.observations = spaces.Dict(
            observation=spaces.Box(-np.inf, np.inf, (size,), np.float32),
            action_mask=spaces.MultiBinary(int(self.actions.n)),
        )

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng.seed(seed)
        self.position, self.agents = self.game.new_initial_state(), list(self.possible_agents)
        self.returns = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.next_turn()

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0.0
        self.position.apply_action(int(action))
        self.next_turn()

    def next_turn(self):
        """Deals the cards or throws the dice, and pays what each player has won since."""
        position = self.position
        while position.is_chance_node():
            outcomes, chances = zip(*position.chance_outcomes(), strict=True)
            position.apply_action(self.rng.choices(outcomes, chances)[0])
        returns = dict(zip(self.agents, position.returns(), strict=True))
        self.rewards = {agent: returns[agent] - self.returns[agent] for agent in self.agents}
        self.returns, is_over = returns, position.is_terminal()
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, is_over)
        self.agent_selection = self.agents[0 if is_over else position.current_player()]

    def observe(self, agent):
        position, player = self.position, self.possible_agents.index(agent)
        read = position.information_state_tensor if self.recalls else position.observation_tensor
        mask = np.zeros(self.actions.n, np.int8)
        mask[position.legal_actions(player)] = 1
        return {"observation": np.array(read(player), np.float32), "action_mask": mask}
