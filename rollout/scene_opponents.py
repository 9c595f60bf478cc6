"""Opponents in a Unity scene, which tells each agent's side but not whom it plays against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from policies.config import Game, OpponentWeights
from policies.policy import Policy
from rollout.envs.base import GroupStep, TimeStep
from rollout.envs.unity.adapter import SceneEnvs
from rollout.envs.unity.roster import OURS
from rollout.episodes import Episode
from rollout.inference import Exploring
from rollout.opponents import POOL, Opponents, Opposition


class SceneOpponents(Opponents):
    """We play one side in the whole scene, and one opponent all others. Both change after as many
    of our episodes as the scene has copies, unless the run's steps say which side is ours. An
    episode keeps the player that it began with.
    """

    def __init__(
        self,
        envs: SceneEnvs,
        opposition: Opposition,
        make_policies: Callable[[], Mapping[str, Policy]],
        slots: np.ndarray,
        seed: int,
    ) -> None:
        everyone = replace(opposition, teams=(tuple(range(len(envs.env_spec.agents))),))
        super().__init__(envs.env_spec, everyone, make_policies, slots, seed)
        self._envs, self._sides = envs, list(envs.env_spec.sides)
        self._turn, self._opponent, self._played = int(slots[0]) // len(slots), self._draw(), 0
        self._side_steps, self._steps = opposition.side_steps, 0
        envs.seat = self._seat

    def _seat(self, side: int) -> int:
        turn = self._steps // self._side_steps if self._side_steps else self._turn
        return OURS if side == self._sides[turn % len(self._sides)] else self._opponent

    def explore(self, exploring: Exploring) -> None:
        super().explore(exploring)
        self._steps = exploring.steps

    def _mark_mixed(self) -> None:
        roster = self._envs.roster
        self.mixed = {roster.episode_of(agent).env for agent in roster.agents.values()}

    def offer(self, opponent: OpponentWeights) -> None:
        is_new = self.owed <= 0
        super().offer(opponent)
        if is_new:
            self._mark_mixed()

    def _columns_of(self, opponent: int, group: str, step: GroupStep) -> np.ndarray:
        return np.asarray(step.player) == opponent

    def only_ours(self, time_step: TimeStep) -> TimeStep:
        groups = {g: step.only(step.player == OURS) for g, step in time_step.groups.items()}
        playing = [s.live if s.waiting is None else s.live | s.waiting for s in groups.values()]
        live = np.hstack([one.reshape(len(time_step.live), -1) for one in playing]).any(1)
        return time_step._replace(groups=groups, live=live)

    def our_team(self, time_step: TimeStep, ended: Sequence[Episode] = ()) -> TimeStep:
        """Each team has a copy to itself."""
        return time_step

    def finish(self, episode: Episode) -> Episode:
        is_whole = episode.result is not None and episode.env not in self.mixed
        if self.past and self._opponent == POOL and is_whole:
            self._games.append(Game(self.past.rating, episode.result or 0.0, self.past.number))
            self.owed -= 1
        self.mixed.discard(episode.env)
        self._played += 1
        if self._played % len(self.seats) == 0:
            self._turn, before, self._opponent = self._turn + 1, self._opponent, self._draw()
            if self._opponent != before:
                self._mark_mixed()
        return episode
