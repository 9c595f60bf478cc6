"""One copy of a JAX game in PettingZoo's turn-based protocol. It does not need PettingZoo."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from policies.spec import MASK_KEY
from rollout.envs.jax.vector import JaxVectorEnv


class JaxTurnEnv:
    """`game` has one copy. Its observation has each player's view in `views`, and whose turn it is
    in `player`. The mask is that player's, and the rewards are by player.
    """

    def __init__(self, game: JaxVectorEnv, players: int) -> None:
        self._game = game
        self.possible_agents = [f"player_{player}" for player in range(players)]
        self.agents: list[str] = []
        self.agent_selection = self.possible_agents[0]
        both: Any = game.single_observation_space
        views = both["views"]
        self._view_space = spaces.Box(views.low[0], views.high[0], dtype=views.dtype)

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self._view_space

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._game.single_action_space

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.agents = list(self.possible_agents)
        self._unseen_rewards = np.zeros(len(self.agents))
        self._terminated = self._truncated = False
        self._begin_turn(*self._game.reset(seed=seed))

    def step(self, action: Any) -> None:
        """Once the game is over, each player leaves with a step."""
        if self._terminated or self._truncated:
            self.agents.remove(self.agent_selection)
            if self.agents:
                self.agent_selection = self.agents[0]
            return
        obs, rewards, terminated, truncated, info = self._game.step(np.array([action], np.int32))
        self._unseen_rewards[self.possible_agents.index(self.agent_selection)] = 0
        self._unseen_rewards += rewards[0]
        self._terminated, self._truncated = bool(terminated[0]), bool(truncated[0])
        self._begin_turn(obs, info)

    def _begin_turn(self, obs: Any, info: dict[str, Any]) -> None:
        self._views = obs["views"][0]
        self.agent_selection = self.possible_agents[obs["player"][0]]
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in self.agents}
        self.infos[self.agent_selection][MASK_KEY] = info[MASK_KEY][0]

    def observe(self, agent: str) -> np.ndarray:
        return self._views[self.possible_agents.index(agent)]

    def last(self) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        agent = self.agent_selection
        reward = float(self._unseen_rewards[self.possible_agents.index(agent)])
        return self.observe(agent), reward, self._terminated, self._truncated, self.infos[agent]

    def agent_iter(self) -> Iterator[str]:
        while self.agents:
            yield self.agent_selection

    def render(self) -> None:
        raise NotImplementedError
