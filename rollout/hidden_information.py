"""Finds out from training's first games whether the players compete and do not see everything.

A policy that always does the same in such a game can be exploited, which its returns do not show.
"""

from typing import Any

import numpy as np

from policies.spec import EnvSpec
from rollout.envs.base import Actions, TimeStep
from rollout.episodes import Episode

WATCHED_MOVES = 4096
# Agents compete if, over so many games, the variance of their joint return is below this share of
# what it would be for independent returns. It is 0 in a zero-sum game.
WATCHED_GAMES, COMPETING = 50, 0.25


class GameWatch:
    """Agents that move at the same time do not see each other's move. In a turn-based game
    something is hidden if the same move on the same observation has had two outcomes, or if no
    opening has come twice. A throw of dice looks the same, and counts too.
    """

    def __init__(self, env_spec: EnvSpec, self_play: bool) -> None:
        self._competes = True if self_play else None
        self._hides = None if env_spec.kind == "turns" else True
        self._returns: list[tuple[float, ...]] = []
        self._outcomes: dict[int, int] = {}
        self._openings: list[int] = []
        self._moves = 0

    @property
    def found(self) -> bool:
        return bool(self._competes and self._hides)

    def add_episodes(self, episodes: list[Episode]) -> None:
        """They must have every agent's return."""
        if self._competes is not None:
            return
        self._returns += [episode.returns for episode in episodes]
        if len(self._returns) >= WATCHED_GAMES:
            returns, self._returns = np.array(self._returns), []
            if apart := returns.var(0).sum():
                self._competes = bool(returns.sum(1).var() < COMPETING * apart)

    def add_moves(self, before: TimeStep, actions: Actions, after: TimeStep) -> None:
        if self._hides is not None or self._competes is False:
            return
        for env in before.live.nonzero()[0].tolist():
            seen, opens, move, outcome = list[Any](), False, list[Any](), list[Any]()
            for group, group_step in before.groups.items():
                agents = len(group_step.live) // len(before.live)
                then = after.groups[group]
                for agent, row in enumerate(range(env * agents, (env + 1) * agents)):
                    if group_step.live[row]:
                        seen += [group, agent, *_bytes(group_step.obs.values(), row)]
                        move, opens = _bytes(actions[group][:2], row), group_step.first[row]
                    # A reward before the end may be for the agent's own last move.
                    if then.live[row] or not after.live[env]:
                        won = not after.live[env] and np.sign(then.reward[row])
                        outcome += [group, agent, won, *_bytes(then.obs.values(), row)]
            key, result = hash((*seen, *move, bool(after.live[env]))), hash(tuple(outcome))
            if self._outcomes.setdefault(key, result) != result:
                self._hides = True
                return
            if opens:
                self._openings.append(hash(tuple(seen)))
            self._moves += 1
        if self._moves >= WATCHED_MOVES and len(self._openings) >= WATCHED_GAMES:
            self._hides = len(set(self._openings)) == len(self._openings)


def _bytes(arrays: Any, row: int) -> list[bytes]:
    return [array[row].tobytes() for array in arrays]
