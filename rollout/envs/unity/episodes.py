"""Counts a scene's steps and episodes as ML-Agents does: by decision, and by agent."""

import zlib
from operator import attrgetter

import numpy as np

from rollout.envs.base import OURS, TimeStep
from rollout.envs.unity.adapter import SceneEnvs
from rollout.envs.unity.roster import Agent
from rollout.episodes import Episode, EpisodeTracker, Start, Statistic, UnderWay


class SceneEpisodes(EpisodeTracker):
    """An episode's place is its agent's column, and the roster adds up its rewards. `steps` are the
    decisions of all agents that we play.

    An episode counts when it ends, as some agents' never do. One that a crash ends is not counted.
    In a game, an episode that ends its team's has a result: the sign of its last reward.
    """

    def __init__(self, envs: SceneEnvs) -> None:
        super().__init__(envs.env_spec, 0)
        self._envs = envs

    def places(self, shortest: int = 0) -> list[int]:
        roster = self._envs.roster
        return [roster.place_of(one) for one in roster.agents.values() if one.answered >= shortest]

    def starts(self, time_step: TimeStep) -> list[Start]:
        found = []
        for agent in sorted(self._envs.born, key=attrgetter("number")):
            if agent.team.player == OURS:
                seen = time_step.groups[agent.group].obs.values()
                checksum = zlib.crc32(b"".join(part[agent.column].tobytes() for part in seen))
                found.append(Start(self._envs.roster.place_of(agent), checksum, agent.team))
        return found

    def close(self, env: int, info: dict[str, float] | None = None) -> Episode:
        roster = self._envs.roster
        (agent,) = (one for one in roster.agents.values() if roster.place_of(one) == env)
        return roster.episode_of(agent)

    def under_way(self, worker: int, seed: tuple[int, ...]) -> UnderWay:
        return UnderWay(worker, seed)

    def cut(self) -> None:
        """The scene forgets its agents when it is reset."""

    def begin(self, time_step: TimeStep) -> None:
        self._note_statistics()

    def add(self, stepped: np.ndarray, time_step: TimeStep) -> list[Episode]:
        envs = self._envs
        self.steps, self._now = self.steps + envs.acted, self._now + 1
        self._note_statistics()
        ours = [ended for ended in envs.ended if ended[0].team.player == OURS]
        for team in dict.fromkeys(agent.team for agent, _ in ours):
            if team.key and not team.members:
                self._note("group_return_mean", team.group_earned, "mean")
        return [self._closed(*ended) for ended in ours]

    def _closed(self, agent: Agent, last_reward: float) -> Episode:
        ends_game = self._envs.player_of and not agent.team.members
        result = float(np.sign(last_reward) + 1) / 2 if ends_game else None
        return self._envs.roster.episode_of(agent)._replace(began=self._now, result=result)

    def _note_statistics(self) -> None:
        for name, value, aggregation in self._envs.statistics:
            self._note(f"stat_{name}", value, aggregation)

    def _note(self, name: str, value: float, aggregation: str) -> None:
        new, old = Statistic(aggregation, value, 1), self.statistics.get(name)
        self.statistics[name] = old.then(new) if old else new
