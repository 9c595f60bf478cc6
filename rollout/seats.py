"""Who plays which agents of a game, and who has won it."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from policies.spec import EnvSpec
from rollout.arrays import where
from rollout.envs.base import OURS, Envs, GroupStep, TimeStep
from rollout.envs.unity.adapter import SceneEnvs
from rollout.episodes import Episode

# Each team's agents, as their places among the EnvSpec's. In a Unity scene, each team's Team Id.
Teams = tuple[tuple[int, ...], ...]


class Seats:
    """In each game we play the team in `seats`, and the one in `opponents` plays all others.

    Each environment has a game, in which we begin with the team that `games` numbers. A Unity scene
    does not tell who plays against whom, so it is a single game. It asks who plays an episode as
    that begins, and the episode keeps its player.
    """

    def __init__(self, envs: Envs, env_spec: EnvSpec, teams: Teams, games: np.ndarray) -> None:
        if isinstance(envs, SceneEnvs):
            envs.player_of, games = self._player_of, games[:1]
        self.teams, self.seats, self.opponents = teams, games % len(teams), np.zeros_like(games)
        team_of = {place: at for at, team in enumerate(teams) for place in team}
        place_of = {agent: place for place, agent in enumerate(env_spec.agents)}
        self._teams_of = {
            group: np.array([team_of[place_of[agent]] for agent in spec.agents])
            for group, spec in env_spec.groups.items()
            if not spec.pooled
        }

    def _player_of(self, side: int) -> int:
        return OURS if side in self.teams[self.seats[0]] else int(self.opponents[0])

    def players(self, group: str, step: GroupStep) -> np.ndarray:
        """For each column, `OURS` or the number of an opponent."""
        if step.player is not None:
            return np.asarray(step.player)
        is_ours = self.seats[:, None] == self._teams_of[group]
        return np.where(is_ours, OURS, self.opponents[:, None]).ravel()

    def move_on(self, game: int) -> None:
        self.seats[game] = (self.seats[game] + 1) % len(self.teams)

    def only_ours(self, time_step: TimeStep) -> TimeStep:
        """Nothing is learned from the opponent's rows."""
        groups = {g: one.only(self.players(g, one) == OURS) for g, one in time_step.groups.items()}
        if time_step.paused is None:
            return time_step._replace(groups=groups)
        # Each team has a copy to itself, so the opponent's copies are not live either.
        playing = [s.live if s.waiting is None else s.live | s.waiting for s in groups.values()]
        live = np.hstack([one.reshape(len(time_step.live), -1) for one in playing]).any(1)
        return time_step._replace(groups=groups, live=live)

    def our_team(self, time_step: TimeStep, ended: Sequence[Episode] = ()) -> TimeStep:
        """As if nobody else were in our copy, for an algorithm that values its agents together.

        Where a game has `ended` in this step and the next has begun, we are in the next seat.
        """
        if time_step.paused is not None:
            return time_step
        moves = np.isin(np.arange(len(self.seats)), [one.env for one in ended]) & time_step.live
        seats = (self.seats + moves) % len(self.teams)
        groups = {
            group: _without_others(step, (seats[:, None] == self._teams_of[group]).ravel())
            for group, step in time_step.groups.items()
        }
        restarted = time_step.restarted and self.our_team(time_step.restarted, ended)
        return time_step._replace(groups=groups, restarted=restarted)

    def with_result(self, episode: Episode) -> Episode:
        """With our team's mean return alone, and the result: the highest such return wins.

        An episode of one agent is ours already, and has its result if it ended its team's.
        """
        if len(episode.returns) == 1:
            return episode
        others = [fmean(episode.returns[place] for place in team) for team in self.teams]
        ours = others.pop(self.seats[episode.env])
        if episode.sums:
            team = self.teams[self.seats[episode.env]]
            sums = {name: tuple(own[place] for place in team) for name, own in episode.sums.items()}
            episode = episode._replace(sums=sums)
        return episode._replace(returns=(ours,), result=float(np.sign(ours - max(others)) + 1) / 2)


def _without_others(step: GroupStep, ours: np.ndarray) -> GroupStep:
    """Zeros stand for an agent that is not there."""
    obs = {name: part.copy() for name, part in step.obs.items()}
    for part in obs.values():
        part[~ours] = 0
    reward = np.where(ours, step.reward, 0)
    info = step.info and {name: where(ours, entry, 0) for name, entry in step.info.items()}
    return step.only(ours)._replace(obs=obs, first=step.first & ours, reward=reward, info=info)
