"""Adds up episodes as they are played."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from policies.errors import RunError
from policies.spec import EnvSpec
from rollout.envs.base import TimeStep
from rollout.envs.returned import SCENARIO
from rollout.info_sums import InfoSums, Sums

# Up to this many are closed quicker one by one than as arrays.
FEW_EPISODES = 8
# The rewards of at most this many steps wait to be added up.
MOST_UNPAID = 256
# Episodes that crash are no accident once they are this many, and over this share of all.
MANY_CRASHES, LARGE_SHARE = 10, 0.25


class Episode(NamedTuple):
    """`returns` has one entry for each of the EnvSpec's agents, in the environment's own units.
    Of pooled agents it has one entry, the mean over all that took part.

    Against an opponent it has only ours, and `result` is 1 for a win, a half for a draw, or 0.
    In an evaluation, `number` orders the episodes by their seeds, and `start` is a checksum of the
    first observation. `began` is on its tracker's clock. One that `crashed` has the returns of the
    steps before its environment raised. In a Unity scene it is one agent's, whose `group` it names
    if there are several. Only there is `shared` set, to the group reward that it was there for, and
    in an evaluation `team`, to a number that it has in common with its teammates. `sums` add up
    some entries of `info` over its steps, for each agent as `returns` do.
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
    group: str | None = None
    shared: float | None = None
    team: int | None = None
    sums: Sums | None = None

    @property
    def scenario(self) -> str | None:
        """The one that its `info` named, by text or by a number."""
        for key, value in (self.info or {}).items():
            if key.partition("=")[0] == SCENARIO:
                return key.partition("=")[2] or f"{value:.15g}"
        return None

    def sum_of(self, name: str) -> float:
        """The mean over its agents. It is 0 if no step gave that entry."""
        own = (self.sums or {}).get(name, (0.0,))
        return sum(own) / len(own)

    @property
    def own_return(self) -> float:
        return sum(self.returns) / len(self.returns)

    @property
    def score(self) -> float:
        """What a policy is judged by."""
        return self.own_return + (self.shared or 0.0)


class Start(NamedTuple):
    """An episode begins in this `place`, which will be its `env`. Teammates share a `team`."""

    place: int
    checksum: int
    team: Hashable = None


class UnderWay(NamedTuple):
    """The oldest unfinished episode of the worker with the index `worker` began at `since`.

    `stretch` changes when its unfinished episodes are abandoned, or the worker is replaced.
    """

    worker: int = 0
    stretch: tuple[int, ...] = ()
    since: float = np.inf


class Statistic(NamedTuple):
    """What an environment has reported under one name. The `aggregation` is mean, sum or latest."""

    aggregation: str
    total: float
    reports: int

    def then(self, later: "Statistic") -> "Statistic":
        if later.aggregation == "latest":
            return later
        return later._replace(total=self.total + later.total, reports=self.reports + later.reports)

    @property
    def value(self) -> float:
        return self.total / self.reports if self.aggregation == "mean" else self.total


def joined(
    earlier: Mapping[str, Statistic], later: Mapping[str, Statistic]
) -> dict[str, Statistic]:
    both = {name: earlier[name].then(later[name]) for name in earlier.keys() & later.keys()}
    return {**earlier, **later, **both}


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
    statistics: Mapping[str, Statistic] = {}

    def then(self, later: "RolloutStats") -> "RolloutStats":
        """Those of this rollout and of its worker's next, which had the same weights."""
        return later._replace(
            steps=self.steps + later.steps,
            episodes=self.episodes + later.episodes,
            seconds={stage: s + later.seconds[stage] for stage, s in self.seconds.items()},
            crashes=self.crashes + later.crashes,
            notices=self.notices + later.notices,
            statistics=joined(self.statistics, later.statistics),
        )


def by_team(played: Sequence[Episode]) -> Sequence[Episode]:
    """Teammates in a Unity scene share their luck, so in a statistic they count as one episode.

    It has their mean score. Where teams differ in size, its distance from the mean of all is
    weighted by its size, as in a cluster-robust standard error.
    """
    if played[0].team is None:
        return played
    teams = defaultdict(list)
    for episode in played:
        teams[episode.team].append(episode)
    mean, size, found = fmean(one.score for one in played), len(played) / len(teams), []
    for members in teams.values():
        score = sum(one.score for one in members) / size + mean * (1 - len(members) / size)
        found.append(members[0]._replace(returns=(score,), shared=None))
    return found


def any_whole(episodes: Collection[Episode]) -> bool:
    return not all(episode.crashed for episode in episodes)


def refuse_crashes(episodes: Collection[Episode], cause: str = "") -> None:
    """What a crashed episode would have gone on to earn is not known, so many spoil every score."""
    crashed = sum(episode.crashed for episode in episodes)
    if crashed >= MANY_CRASHES and crashed > LARGE_SHARE * len(episodes):
        raise RunError(
            f"The environment raised an exception in {crashed} of the last {len(episodes)} "
            f"episodes. Fix it, or end such an episode with `terminated` and a reward. {cause}"
        )


class EpisodeTracker:
    """An episode has a place, which here is its environment.

    Its clock orders episodes by their start. It counts steps, and never runs backwards.

    A step in which nothing ends costs no arithmetic: its rewards are added up later. The entries of
    `info` that are `summed` must come with each step.
    """

    def __init__(self, env_spec: EnvSpec, envs: int, summed: Sequence[str] = ()) -> None:
        self._sums = InfoSums(env_spec, envs, summed) if summed else None
        self.steps = 0  # of all environments together
        self.statistics: dict[str, Statistic] = {}  # since they were last taken
        specs = env_spec.groups.items()
        self._returns = {group: np.zeros((envs, len(spec.agents))) for group, spec in specs}
        self._unpaid: dict[str, list[np.ndarray]] = {group: [] for group in env_spec.groups}
        self._born = np.zeros(envs, np.int64) if env_spec.pooled else None
        # An episode's length is the number of passes since its own `_since`.
        self._passes, self._since = 0, np.zeros(envs, np.int64)
        self._midway: set[int] = set()
        self._now, self._began, self._cuts = 0, np.zeros(envs, dtype=np.int64), 0

    @property
    def lengths(self) -> np.ndarray:
        return self._passes - self._since

    def places(self, shortest: int = 0) -> list[int]:
        """Those whose unfinished episode has at least so many steps."""
        return list((self.lengths >= shortest).nonzero()[0].tolist())

    def starts(self, time_step: TimeStep) -> list[Start]:
        """The episodes whose first actions are to be chosen for `time_step`."""
        envs = (time_step.live & (self._since == self._passes)).nonzero()[0].tolist()
        return [Start(env, _checksum(time_step, env)) for env in envs]

    def catch_up(self, steps: int) -> None:
        """Moves the clock on to the run's `steps`, so that all workers' clocks stay together."""
        self._now = max(self._now, steps)
        self._began[self._since == self._passes] = self._now

    def under_way(self, worker: int, seed: tuple[int, ...]) -> UnderWay:
        seen = np.delete(self._began, list(self._midway)) if self._midway else self._began
        return UnderWay(worker, (*seed, self._cuts), int(seen.min(initial=self._now)))

    def take_statistics(self) -> dict[str, Statistic]:
        taken, self.statistics = self.statistics, {}
        return taken

    def cut(self) -> None:
        """Abandons the unfinished episodes."""
        self._cuts += 1
        self._close_many(list(range(len(self._since))), {})

    def flush(self) -> list[Episode]:
        """The episodes that `add` has held back, which here are none."""
        return []

    def begin(self, time_step: TimeStep) -> None:
        """After a reset. An episode whose beginning was not seen is not reported."""
        self._close_many(list(range(len(self._since))), {})
        self._note_beginnings(time_step)

    def _note_beginnings(self, time_step: TimeStep) -> None:
        if self._born is not None:
            for group, totals in self._returns.items():
                self._born += time_step.groups[group].first.reshape(-1, *totals.shape).sum((0, 2))
        if time_step.midway is not None:
            self._midway = set(np.flatnonzero(time_step.midway).tolist())

    def add(self, stepped: np.ndarray, time_step: TimeStep) -> list[Episode]:
        """Counts a step of the environments that `stepped`, and returns the episodes it ended."""
        steps, envs = int(np.count_nonzero(stepped)), len(stepped)
        self.steps, self._passes, self._now = self.steps + steps, self._passes + 1, self._now + 1
        if steps < envs:
            self._since[~stepped] += 1
        for group, unpaid in self._unpaid.items():
            unpaid.append(time_step.groups[group].reward)
        if self._sums:
            self._sums.add(stepped, time_step)
        if len(unpaid) > MOST_UNPAID:
            self._pay()
        crashed = self._close_broken(time_step) if time_step.broken else []
        if self._born is not None or time_step.midway is not None:
            self._note_beginnings(time_step)
        if np.count_nonzero(time_step.live) == envs:
            return crashed
        ended = (stepped > time_step.live).nonzero()[0].tolist()
        if self._midway:
            for env in (partial := self._midway.intersection(ended)):
                self.close(env)
            ended = [env for env in ended if env not in partial]
            self._midway -= partial
        if len(ended) > FEW_EPISODES:
            return crashed + self._close_many(ended, time_step.infos)
        return crashed + [self.close(env, time_step.infos.get(env)) for env in ended]

    def add_stretch(
        self,
        stepped: np.ndarray,
        reward: np.ndarray,
        ended: np.ndarray,
        infos: Mapping[tuple[int, int], dict[str, float]],
    ) -> list[Episode]:
        """As `add` does for each of some steps of one agent, `[T, B]`."""
        self._pay()
        (totals,), (passes, envs) = self._returns.values(), stepped.shape
        ends, columns = ended & stepped, np.arange(envs)
        # Episode k of an environment has the place `k * envs + env`.
        places = np.zeros((passes + 1, envs), np.int64)
        np.cumsum(ends, axis=0, out=places[1:])
        places = places * envs + columns
        during, last, size = places[:-1].ravel(), places[-1], int(places[-1].max()) + 1
        returns: np.ndarray = np.bincount(during, reward.ravel(), size)
        lengths = np.bincount(during[stepped.ravel()], minlength=size)
        began = np.empty(size, np.int64)
        returns[:envs] += totals[:, 0]
        lengths[:envs] += self.lengths
        rows, over = ends.nonzero()
        done = places[rows, over]
        began[:envs], began[done + envs] = self._began, self._now + rows + 1

        self.steps += int(np.count_nonzero(stepped))
        self._passes, self._now = self._passes + passes, self._now + passes
        totals[:, 0], self._began = returns[last], began[last]
        self._since = self._passes - lengths[last]
        numbers = map(infos.get, zip(rows.tolist(), over.tolist(), strict=True))
        by_agent = zip(returns[done].tolist(), strict=True)
        fields = over.tolist(), lengths[done].tolist(), by_agent, numbers, began[done].tolist()
        return list(map(Episode, *fields))

    def _pay(self) -> None:
        for unpaid, totals in zip(self._unpaid.values(), self._returns.values(), strict=True):
            if len(unpaid) == 1 and unpaid[0].size == totals.size:
                totals += unpaid[0].reshape(totals.shape)
            elif unpaid:  # a step may have several lanes
                totals += np.concatenate(unpaid, dtype=float).reshape(-1, *totals.shape).sum(0)
            unpaid.clear()

    def _close_broken(self, time_step: TimeStep) -> list[Episode]:
        """An environment that raised in its reset had no episode."""
        closed = [self.close(env)._replace(crashed=True) for env in time_step.broken]
        seen = [one for one in closed if one.length and one.env not in self._midway]
        self._midway.difference_update(time_step.broken)
        return seen

    def _close_many(self, envs: list[int], infos: Mapping[int, Any]) -> list[Episode]:
        self._pay()
        rows, born = np.array(envs), self._born
        if own := self._sums:
            sums = [own.take(env, None if born is None else int(born[env])) for env in envs]
        returns = np.concatenate([totals[rows] for totals in self._returns.values()], axis=1)
        if self._born is not None:
            returns = returns.sum(1, keepdims=True) / np.maximum(self._born[rows, None], 1)
            self._born[rows] = 0
        lengths, began = (self._passes - self._since[rows]).tolist(), self._began[rows].tolist()
        self._since[rows], self._began[rows] = self._passes, self._now
        for totals in self._returns.values():
            totals[rows] = 0
        by_agent = map(tuple, returns.tolist())
        episodes = list(map(Episode, envs, lengths, by_agent, map(infos.get, envs), began))
        if self._sums:
            return [one._replace(sums=own) for one, own in zip(episodes, sums, strict=True)]
        return episodes

    def close(self, env: int, info: dict[str, float] | None = None) -> Episode:
        """The episode in that place, as far as it has come."""
        if self._born is not None or self._sums:
            return self._close_many([env], {env: info})[0]
        self._pay()
        returns: list[float] = []
        for totals in self._returns.values():
            returns += totals[env].tolist()
            totals[env] = 0.0
        length, self._since[env] = self._passes - self._since.item(env), self._passes
        began, self._began[env] = self._began.item(env), self._now
        return Episode(env, length, tuple(returns), info, began)


def _checksum(time_step: TimeStep, env: int) -> int:
    parts = [part for group_step in time_step.groups.values() for part in group_step.obs.values()]
    rows = [part.reshape(time_step.lanes, len(time_step.live), -1)[0, env] for part in parts]
    return zlib.crc32(b"".join(row.tobytes() for row in rows))
