"""The other sides of a game: past policies, other runs and scripts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from policies.action_selection import Choice, Noise
from policies.config import Exploration, Game, OpponentWeights
from policies.model import acting_tensors, unpack
from policies.policy import Policy
from policies.spec import EnvSpec
from rollout.envs.base import GroupStep, TimeStep
from rollout.episodes import Episode
from rollout.inference import Exploring, PolicyRunner
from rollout.scripts import Script, ScriptRunner


@dataclass(frozen=True)
class Trained:
    """A policy for each group, and whether they are played greedily or by sampling."""

    policies: Mapping[str, Policy]
    greedy: bool

    def runners(self, env_spec: EnvSpec, envs: int, noise: Noise) -> dict[str, PolicyRunner]:
        runners = {}
        for group, spec in env_spec.groups.items():
            runners[group] = PolicyRunner(self.policies[group], spec.agents, envs, noise)
            runners[group].explore(Exploring(Exploration("greedy" if self.greedy else "softmax")))
        return runners


Side = Trained | Script
# Each team's agents, as their places among the EnvSpec's.
Teams = tuple[tuple[int, ...], ...]
POOL = -1


class SideRunner:
    """Plays one side, in `envs` environments."""

    def __init__(
        self, side: Side, env_spec: EnvSpec, envs: int, noise: Noise, seed: tuple[int, ...]
    ) -> None:
        self.networks = side.runners(env_spec, envs, noise) if isinstance(side, Trained) else {}
        self._scripts = {
            group: ScriptRunner(side, spec, (*seed, place))
            for place, (group, spec) in enumerate(env_spec.groups.items())
            if isinstance(side, Script)
        }

    def choose(self, group: str, step: GroupStep, columns: np.ndarray | bool) -> Choice:
        """Only the choices in these `columns` are used."""
        if self.networks:
            return self.networks[group].choose(step)
        return self._scripts[group].choose(step, columns)


@dataclass(frozen=True)
class Opposition:
    """Who takes the other seats: in training the pool under `self_play`, and the `fixed` ones.

    In a Unity scene, we change sides after every `side_steps`, if that is set.
    """

    teams: Teams
    self_play: bool
    fixed: Sequence[Side]
    evaluated: Sequence[Side]
    side_steps: int | None = None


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
        return choice_where(self.ours[group].ravel(), ours, theirs)

    def only_ours(self, time_step: TimeStep) -> TimeStep:
        """Nothing is learned from the opponent's rows."""
        groups = {g: step.only(self.ours[g].ravel()) for g, step in time_step.groups.items()}
        return time_step._replace(groups=groups)

    def our_team(self, time_step: TimeStep, ended: Sequence[Episode] = ()) -> TimeStep:
        """As if nobody else were there, for an algorithm that values all its agents together.

        Where a game has `ended` in this step and the next has begun, we are in the next seat.
        """
        moves = np.isin(np.arange(len(self.seats)), [one.env for one in ended]) & time_step.live
        seats = (self.seats + moves) % len(self.teams)
        groups = {
            group: _without_others(step, (seats[:, None] == self._teams_of[group]).ravel())
            for group, step in time_step.groups.items()
        }
        restarted = time_step.restarted and self.our_team(time_step.restarted, ended)
        return time_step._replace(groups=groups, restarted=restarted)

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
        self.rng, noise = np.random.default_rng(seed), Noise(seed)
        self.runners = {
            number: SideRunner(side, env_spec, len(slots), noise, (seed, number))
            for number, side in sides.items()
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

    def explore(self, exploring: Exploring) -> None:
        """A past policy explores as ours does."""
        for runner in self.runners[POOL].networks.values() if POOL in self.runners else ():
            runner.explore(exploring._replace(with_log_prob=False, for_update=False))

    def merge_actions(
        self, time_step: TimeStep, choices: Mapping[str, Choice]
    ) -> dict[str, Choice]:
        """The actions to take: our `choices` in our seats, and the opponents' in the others."""
        actions = dict(choices)
        for group, step in time_step.groups.items():
            for number, runner in self.runners.items():
                columns = self._columns_of(number, group, step)
                theirs = runner.choose(group, step, columns)
                actions[group] = choice_where(columns, theirs, actions[group])
        return actions

    def _columns_of(self, opponent: int, group: str, step: GroupStep) -> np.ndarray:
        return ((self.playing == opponent)[:, None] & ~self.ours[group]).ravel()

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


def _without_others(step: GroupStep, ours: np.ndarray) -> GroupStep:
    """Zeros stand for an agent that is not there."""
    obs = {name: part.copy() for name, part in step.obs.items()}
    for part in obs.values():
        part[~ours] = 0
    reward = np.where(ours, step.reward, 0)
    return step.only(ours)._replace(obs=obs, first=step.first & ours, reward=reward)


def choice_where(rows: np.ndarray, one: Choice, other: Choice) -> Choice:
    continuous = np.where(rows[:, None], one.continuous, other.continuous)
    return Choice(continuous, np.where(rows[:, None], one.discrete, other.discrete))
