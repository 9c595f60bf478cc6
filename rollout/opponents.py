"""The other side of a game of two: policies that take one seat of each environment."""

from collections.abc import Mapping, Sequence

import numpy as np

from policies.action_selection import Choice
from policies.config import OpponentWeights
from policies.model import acting_tensors, unpack
from policies.policy import Policy
from policies.spec import EnvSpec
from rollout.batch import Batch
from rollout.envs.base import GroupStep
from rollout.episodes import Episode
from rollout.inference import PolicyRunner, Select


class Opponent:
    """Our policy takes the first seat in the environments whose `slots` are even."""

    def __init__(
        self, env_spec: EnvSpec, policies: Mapping[str, Policy], slots: np.ndarray
    ) -> None:
        self.runners = {
            group: PolicyRunner(policy, len(slots)) for group, policy in policies.items()
        }
        self.seats = slots % 2
        self.ours = {
            group: self.seats[:, None] == [env_spec.agents.index(agent) for agent in spec.agents]
            for group, spec in env_spec.groups.items()
        }

    def merge_actions(
        self, group: str, group_step: GroupStep, ours: Choice, select: Select
    ) -> Choice:
        """The actions to take: ours in our seats, and the opponent's in the others."""
        return self.merged(group, ours, self.runners[group].choose(group_step, select))

    def merged(self, group: str, ours: Choice, theirs: Choice) -> Choice:
        is_ours = self.ours[group].reshape(-1, 1)
        continuous = np.where(is_ours, ours.continuous, theirs.continuous)
        return Choice(continuous, np.where(is_ours, ours.discrete, theirs.discrete))

    def without(self, group: str, batch: Batch) -> Batch:
        """Nothing is learned from the opponent's rows."""
        return batch._replace(live=batch.live & self.ours[group])

    def with_result(self, episode: Episode) -> Episode:
        """With our return alone, and the result: the higher return wins."""
        seat = self.seats[episode.env]
        ours, theirs = episode.returns[seat], episode.returns[1 - seat]
        return episode._replace(returns=(ours,), result=float(np.sign(ours - theirs) + 1) / 2)


class SelfPlayOpponent(Opponent):
    """Keeps an opponent for as many games as there are environments, however long they take."""

    def __init__(
        self, env_spec: EnvSpec, policies: Mapping[str, Policy], slots: np.ndarray
    ) -> None:
        super().__init__(env_spec, policies, slots)
        self.tensors = acting_tensors(policies.values())
        self.rating, self.owed = 0.0, 0
        self.mixed: set[int] = set()  # environments whose game began against the one before

    def offer(self, opponent: OpponentWeights) -> None:
        if self.owed <= 0:
            unpack(opponent.vector, self.tensors)
            self.rating, self.owed = opponent.rating, len(self.seats)
            self.mixed = set(range(len(self.seats)))

    def games(self, episodes: Sequence[Episode]) -> tuple[tuple[float, float], ...]:
        """For each whole game against this opponent, its rating and our result."""
        games = []
        for episode in episodes:
            if episode.env not in self.mixed and episode.result is not None:
                games.append((self.rating, episode.result))
            self.mixed.discard(episode.env)
        self.owed -= len(games)
        return tuple(games)
