"""The other sides of a game: past policies, other runs and scripts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from policies.action_selection import Choice, Noise
from policies.config import Exploration, Game, OpponentWeights
from policies.model import acting_tensors, unpack
from policies.policy import Policy
from policies.spec import EnvSpec
from rollout.envs.base import Envs, GroupStep, TimeStep
from rollout.episodes import Episode, EpisodeTracker
from rollout.inference import Exploring, PolicyRunner
from rollout.scripts import Script, ScriptRunner
from rollout.seats import Seats, Teams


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

    def take_over(self, group: str, step: GroupStep, columns: np.ndarray, other: Choice) -> Choice:
        """Its own choices in these `columns`, and the `other` ones in the rest."""
        own, rows = self.choose(group, step, columns), columns[:, None]
        continuous = np.where(rows, own.continuous, other.continuous)
        return Choice(continuous, np.where(rows, own.discrete, other.discrete))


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


class Opponents:
    """In training. Each game draws one opponent for all the other seats.

    `slots` number our environments among those of all workers. Where they are one game, as in a
    Unity scene, it lasts for as many of our episodes. A past policy is kept for as many games as
    there are environments, however long they take.
    """

    def __init__(
        self,
        envs: Envs,
        env_spec: EnvSpec,
        tracker: EpisodeTracker,
        opposition: Opposition,
        make_policies: Callable[[], Mapping[str, Policy]],
        slots: np.ndarray,
        seed: int,
    ) -> None:
        self._tracker, self._copies, self._side_steps = tracker, len(slots), opposition.side_steps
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
        self._episodes_per_game = len(slots) if env_spec.is_scene else 1
        self.seats = Seats(envs, env_spec, opposition.teams, slots // self._episodes_per_game)
        self.seats.opponents[:] = [self._draw() for _ in self.seats.opponents]
        self._follow_steps(0)
        self.past: OpponentWeights | None = None
        self._owed = self._played = 0
        self._mixed: set[int] = set()  # the places whose episode began against the one before
        self._games: list[Game] = []

    def _draw(self) -> int:
        """Beside fixed opponents, the pool gets half of the games."""
        if POOL in self.runners and (not self._count or self.rng.random() < 0.5):
            return POOL
        return int(self.rng.integers(self._count))

    def _follow_steps(self, steps: int) -> None:
        if self._side_steps:
            self.seats.seats[:] = steps // self._side_steps % len(self.seats.teams)

    def offer(self, opponent: OpponentWeights) -> None:
        if self._owed <= 0:
            unpack(opponent.vector, self.tensors)
            self.past, self._owed = opponent, self._copies
            self._mixed = set(self._tracker.places())

    def explore(self, exploring: Exploring) -> None:
        """A past policy explores as ours does."""
        self._follow_steps(exploring.steps)
        for runner in self.runners[POOL].networks.values() if POOL in self.runners else ():
            runner.explore(exploring._replace(with_log_prob=False, for_update=False))

    def merge_actions(
        self, time_step: TimeStep, choices: Mapping[str, Choice]
    ) -> dict[str, Choice]:
        """The actions to take: our `choices` in our seats, and the opponents' in the others."""
        actions = dict(choices)
        for group, step in time_step.groups.items():
            players = self.seats.players(group, step)
            for number, runner in self.runners.items():
                actions[group] = runner.take_over(group, step, players == number, actions[group])
        return actions

    def finish(self, episode: Episode) -> Episode:
        """Returns it with its result. If it ends a game, the next has another seat and opponent."""
        episode, game = self.seats.with_result(episode), episode.env % len(self.seats.opponents)
        opponent, result = self.seats.opponents[game], episode.result
        is_whole = not episode.crashed and episode.env not in self._mixed
        if self.past and opponent == POOL and is_whole and result is not None:
            self._games.append(Game(self.past.rating, result, self.past.number))
            self._owed -= 1
        self._mixed.discard(episode.env)
        self._played += 1
        if self._played % self._episodes_per_game == 0:
            self._next_game(game)
        return episode

    def _next_game(self, game: int) -> None:
        if not self._side_steps:
            self.seats.move_on(game)
        before, self.seats.opponents[game] = self.seats.opponents[game], self._draw()
        if self._episodes_per_game > 1 and self.seats.opponents[game] != before:
            self._mixed = set(self._tracker.places())

    def games(self) -> tuple[Game, ...]:
        """The whole games against past policies since the last call."""
        games, self._games = tuple(self._games), []
        return games
