"""Adds up episodes as they are played."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from policies.spec import EnvSpec
from rollout.envs.base import TimeStep

# Up to this many are closed quicker one by one than as arrays.
FEW_EPISODES = 8


class Episode(NamedTuple):
    """`returns` has one entry for each of the EnvSpec's agents, in the environment's own units.

    Against an opponent it has only ours, and `result` is 1 for a win, a half for a draw, or 0.
    In an evaluation, `number` orders the episodes by their seeds.
    """

    env: int
    length: int
    returns: tuple[float, ...]
    info: dict[str, float] | None = None
    result: float | None = None
    number: int = 0

    @property
    def score(self) -> float:
        return sum(self.returns) / len(self.returns)


class RolloutStats(NamedTuple):
    """The little that the driver needs to know of a rollout.

    `notices` are log levels and messages for the driver's log. `epoch` is the one that the worker
    was given with its environment.
    """

    steps: int
    version: int
    episodes: list[Episode]
    seconds: dict[str, float]
    crashes: list[str]
    notices: tuple[tuple[int, str], ...] = ()
    epoch: int = 0


class EpisodeTracker:
    def __init__(self, env_spec: EnvSpec, envs: int) -> None:
        self.returns = {g: np.zeros(envs * len(spec.agents)) for g, spec in env_spec.groups.items()}
        self._by_env = [totals.reshape(envs, -1) for totals in self.returns.values()]
        self.lengths = np.zeros(envs, dtype=np.int64)
        self._midway: set[int] = set()

    def begin(self, time_step: TimeStep) -> None:
        """An episode whose beginning was not seen is not reported."""
        if time_step.midway is not None:
            self._midway = set(np.flatnonzero(time_step.midway).tolist())

    def add(self, stepped: np.ndarray, time_step: TimeStep) -> list[Episode]:
        """Counts a step of the environments that `stepped`, and returns the episodes it ended."""
        self.lengths += stepped
        for group, totals in self.returns.items():
            totals += time_step.groups[group].reward
        for env in time_step.broken:
            self.close(env)
        self.begin(time_step)
        ended = (~time_step.live).nonzero()[0].tolist()
        if self._midway:
            for env in (partial := self._midway.intersection(ended)):
                self.close(env)
            ended = [env for env in ended if env not in partial]
            self._midway -= partial
        if len(ended) > FEW_EPISODES:
            return self._close_many(ended, time_step.infos)
        return [self.close(env, time_step.infos.get(env)) for env in ended] if ended else []

    def _close_many(self, envs: list[int], infos: Mapping[int, dict[str, float]]) -> list[Episode]:
        rows = np.array(envs)
        returns = np.concatenate([totals[rows] for totals in self._by_env], axis=1).tolist()
        lengths = self.lengths[rows].tolist()
        for totals in (self.lengths, *self._by_env):
            totals[rows] = 0
        return list(map(Episode, envs, lengths, map(tuple, returns), map(infos.get, envs)))

    def close(self, env: int, info: dict[str, float] | None = None) -> Episode:
        returns: list[float] = []
        for totals in self._by_env:
            returns += totals[env].tolist()
            totals[env] = 0.0
        length, self.lengths[env] = self.lengths.item(env), 0
        return Episode(env, length, tuple(returns), info)
