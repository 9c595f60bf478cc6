"""Adds up episodes as they are played."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from policies.errors import RunError
from policies.spec import EnvSpec
from rollout.envs.base import TimeStep

# Up to this many are closed quicker one by one than as arrays.
FEW_EPISODES = 8
# Episodes that crash are no accident once they are this many, and over this share of all.
MANY_CRASHES, LARGE_SHARE = 10, 0.25


class Episode(NamedTuple):
    """`returns` has one entry for each of the EnvSpec's agents, in the environment's own units.

    Against an opponent it has only ours, and `result` is 1 for a win, a half for a draw, or 0.
    In an evaluation, `number` orders the episodes by their seeds, and `start` is a checksum of the
    first observation. `began` is on its tracker's clock. One that `crashed` has the returns of the
    steps before its environment raised.
    """

    env: int
    length: int
    returns: tuple[float, ...]
    info: dict[str, float] | None = None
    began: int = 0
    result: float | None = None
    number: int = 0
    crashed: bool = False
    start: int = 0

    @property
    def score(self) -> float:
        return sum(self.returns) / len(self.returns)


class UnderWay(NamedTuple):
    """The oldest unfinished episode of the worker with the index `worker` began at `since`.

    `stretch` changes when its unfinished episodes are abandoned, or the worker is replaced.
    """

    worker: int = 0
    stretch: tuple[int, ...] = ()
    since: float = np.inf


class RolloutStats(NamedTuple):
    """The little that the driver needs to know of a rollout.

    `notices` are log levels and messages for the driver's log. `env_version` is the one that the
    worker was given with its environment. `hidden_information` says that it has found that to be a
    game in which the players do not see everything.
    """

    steps: int
    version: int
    episodes: list[Episode]
    seconds: dict[str, float]
    crashes: list[str]
    notices: tuple[tuple[int, str], ...] = ()
    env_version: int = 0
    under_way: UnderWay = UnderWay()
    hidden_information: bool = False


def refuse_crashes(episodes: Collection[Episode], cause: str = "") -> None:
    """What a crashed episode would have gone on to earn is not known, so many spoil every score."""
    crashed = sum(episode.crashed for episode in episodes)
    if crashed >= MANY_CRASHES and crashed > LARGE_SHARE * len(episodes):
        raise RunError(
            f"The environment raised an exception in {crashed} of the last {len(episodes)} "
            f"episodes. Fix it, or end such an episode with `terminated` and a reward. {cause}"
        )


class EpisodeTracker:
    """Its clock orders episodes by their start. It counts steps, and never runs backwards."""

    def __init__(self, env_spec: EnvSpec, envs: int) -> None:
        self.returns = {g: np.zeros(envs * len(spec.agents)) for g, spec in env_spec.groups.items()}
        self._by_env = [totals.reshape(envs, -1) for totals in self.returns.values()]
        self.lengths = np.zeros(envs, dtype=np.int64)
        self._midway: set[int] = set()
        self._now, self._began, self._cuts = 0, np.zeros(envs, dtype=np.int64), 0

    def catch_up(self, steps: int) -> None:
        """Moves the clock on to the run's `steps`, so that all workers' clocks stay together."""
        self._now = max(self._now, steps)
        self._began[self.lengths == 0] = self._now

    def under_way(self, worker: int, seed: tuple[int, ...]) -> UnderWay:
        seen = np.delete(self._began, list(self._midway)) if self._midway else self._began
        return UnderWay(worker, (*seed, self._cuts), int(seen.min(initial=self._now)))

    def cut(self) -> None:
        """Abandons the unfinished episodes."""
        self._cuts += 1
        for env in range(len(self.lengths)):
            self.close(env)

    def begin(self, time_step: TimeStep) -> None:
        """An episode whose beginning was not seen is not reported."""
        if time_step.midway is not None:
            self._midway = set(np.flatnonzero(time_step.midway).tolist())

    def add(self, stepped: np.ndarray, time_step: TimeStep) -> list[Episode]:
        """Counts a step of the environments that `stepped`, and returns the episodes it ended."""
        self.lengths += stepped
        self._now += 1
        for group, totals in self.returns.items():
            totals += time_step.groups[group].reward
        crashed = self._close_broken(time_step) if time_step.broken else []
        self.begin(time_step)
        ended = (~time_step.live).nonzero()[0].tolist()
        if self._midway:
            for env in (partial := self._midway.intersection(ended)):
                self.close(env)
            ended = [env for env in ended if env not in partial]
            self._midway -= partial
        if len(ended) > FEW_EPISODES:
            return crashed + self._close_many(ended, time_step.infos)
        if not ended:
            return crashed
        return crashed + [self.close(env, time_step.infos.get(env)) for env in ended]

    def _close_broken(self, time_step: TimeStep) -> list[Episode]:
        """An environment that raised in its reset had no episode."""
        closed = [self.close(env)._replace(crashed=True) for env in time_step.broken]
        seen = [one for one in closed if one.length and one.env not in self._midway]
        self._midway.difference_update(time_step.broken)
        return seen

    def _close_many(self, envs: list[int], infos: Mapping[int, dict[str, float]]) -> list[Episode]:
        rows = np.array(envs)
        returns = np.concatenate([totals[rows] for totals in self._by_env], axis=1).tolist()
        lengths, began = self.lengths[rows].tolist(), self._began[rows].tolist()
        self._began[rows] = self._now
        for totals in (self.lengths, *self._by_env):
            totals[rows] = 0
        return list(map(Episode, envs, lengths, map(tuple, returns), map(infos.get, envs), began))

    def close(self, env: int, info: dict[str, float] | None = None) -> Episode:
        returns: list[float] = []
        for totals in self._by_env:
            returns += totals[env].tolist()
            totals[env] = 0.0
        length, self.lengths[env] = self.lengths.item(env), 0
        began, self._began[env] = self._began.item(env), self._now
        return Episode(env, length, tuple(returns), info, began)
