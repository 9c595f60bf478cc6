"""The other sides of a game: past policies, other runs and scripts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np

from policies import action_selection
from policies.action_selection import Choice, Noise
from policies.config import Game, OpponentWeights
from policies.model import acting_tensors, unpack
from policies.policy import Policy
from policies.spec import EnvSpec
from rollout.envs.base import GroupStep
from rollout.episodes import Episode
from rollout.inference import PolicyRunner, Select
from rollout.scripts import Script, ScriptRunner


@dataclass(frozen=True)
class Trained:
    """A policy for each group, and whether they are played greedily or by sampling."""

    policies: Mapping[str, Policy]
    greedy: bool

    def select(self, noise: Noise) -> Select:
        if self.greedy:
            return action_selection.greedy
        return partial(action_selection.sample, noise=noise, with_log_prob=False)


Side = Trained | Script
# Each team's agents, as their places among the EnvSpec's.
Teams = tuple[tuple[int, ...], ...]
POOL = -1


@dataclass(frozen=True)
class Opposition:
    """Who takes the other seats: in training the pool under `self_play`, and the `fixed` ones."""

    teams: Teams
    self_play: bool
    fixed: Sequence[Side]
    evaluated: Sequence[Side]


class Seats:
    """Our policy plays one team in each environment: at first the one that `games` numbers."""

    def __init__(self, env_spec: EnvSpec, teams: Teams, games: np.ndarray) -> None:
        self.teams, self.seats = teams, games % len(teams)
        team_of = {env_spec.agents[place]: at for at, team in enumerate(teams) for place in team}
        self._teams_of = {
            group: np.array([team_of[agent] for agent in spec.agents])
            for group, spec in env_spec.groups.items()
        }
        self.ours = {group: self.seats[:, None] == of for group, of in self._teams_of.items()}

    def move_on(self, env: int) -> None:
        """In that environment's next game, we play the next team."""
        self.seats[env] = seat = (self.seats[env] + 1) % len(self.teams)
        for group, teams in self._teams_of.items():
            self.ours[group][env] = teams == seat

    def merged(self, group: str, ours: Choice, theirs: Choice) -> Choice:
        return _where(self.ours[group].ravel(), ours, theirs)

    def only_ours(self, group: str, group_step: GroupStep) -> GroupStep:
        """Nothing is learned from the opponent's rows."""
        return group_step._replace(live=group_step.live & self.ours[group].ravel())

    def with_result(self, episode: Episode) -> Episode:
        """With our team's mean return alone, and the result: the highest such return wins."""
        others = [fmean(episode.returns[place] for place in team) for team in self.teams]
        ours = others.pop(self.seats[episode.env])
        return episode._replace(returns=(ours,), result=float(np.sign(ours - max(others)) + 1) / 2)


class Opponents(Seats):
    """In training. Each game draws one opponent for all the other seats.

    A past policy is kept for as many games as there are environments, however long they take.
    """

    def __init__(
        self,
        env_spec: EnvSpec,
        opposition: Opposition,
        make_policies: Callable[[], Mapping[str, Policy]],
        slots: np.ndarray,
        seed: int,
    ) -> None:
        super().__init__(env_spec, opposition.teams, slots)
        sides, self._count = dict(enumerate(opposition.fixed)), len(opposition.fixed)
        if opposition.self_play:
            past = make_policies()
            sides[POOL] = Trained(past, greedy=False)
            self.tensors = acting_tensors(past.values())
        self.runners = {
            number: {
                group: ScriptRunner(side, spec, (seed, number, place))
                if isinstance(side, Script)
                else PolicyRunner(side.policies[group], len(slots))
                for place, (group, spec) in enumerate(env_spec.groups.items())
            }
            for number, side in sides.items()
        }
        self.rng, noise = np.random.default_rng(seed), Noise(seed)
        self.selects = {
            n: one.select(noise) for n, one in sides.items() if isinstance(one, Trained)
        }
        self.playing = np.array([self._draw() for _ in slots])
        self.past: OpponentWeights | None = None
        self.owed = 0
        self.mixed: set[int] = set()  # environments whose game began against the one before
        self._games: list[Game] = []

    def _draw(self) -> int:
        """Beside fixed opponents, the pool gets half of the games."""
        if POOL in self.runners and (not self._count or self.rng.random() < 0.5):
            return POOL
        return int(self.rng.integers(self._count))

    def offer(self, opponent: OpponentWeights) -> None:
        if self.owed <= 0:
            unpack(opponent.vector, self.tensors)
            self.past, self.owed = opponent, len(self.seats)
            self.mixed = set(range(len(self.seats)))

    def merge_actions(
        self, group: str, group_step: GroupStep, choice: Choice, select: Select
    ) -> Choice:
        """The actions to take: our `choice` in our seats, and the opponents' in the others.

        A past policy explores as ours does, by `select`.
        """
        for number, runners in self.runners.items():
            rows = ((self.playing == number)[:, None] & ~self.ours[group]).ravel()
            if isinstance(runner := runners[group], ScriptRunner):
                theirs = runner.choose(group_step, rows)
            else:
                theirs = runner.choose(
                    group_step, select if number == POOL else self.selects[number]
                )
            choice = _where(rows, theirs, choice)
        return choice

    def finish(self, episode: Episode) -> Episode:
        """Returns it with its result, and gives that environment its next seat and opponent."""
        episode, env = self.with_result(episode), episode.env
        is_whole = not episode.crashed and env not in self.mixed
        if self.past and self.playing[env] == POOL and is_whole:
            self._games.append(Game(self.past.rating, episode.result or 0.0, self.past.number))
            self.owed -= 1
        self.mixed.discard(env)
        self.playing[env] = self._draw()
        self.move_on(env)
        return episode

    def games(self) -> tuple[Game, ...]:
        """The whole games against past policies since the last call."""
        games, self._games = tuple(self._games), []
        return games


def _where(rows: np.ndarray, one: Choice, other: Choice) -> Choice:
    continuous = np.where(rows[:, None], one.continuous, other.continuous)
    return Choice(continuous, np.where(rows[:, None], one.discrete, other.discrete))
