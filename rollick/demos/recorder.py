"""Puts the steps of an evaluation together into each agent's episodes."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from policies.spec import EnvSpec, Spec
from rollick.demos.file import Track
from rollout.batch import map_arrays
from rollout.envs.base import GroupStep
from rollout.envs.unity.roster import place_of

if TYPE_CHECKING:
    from rollout.evaluate import Step


class _AgentEpisode:
    """One agent, from its first decision to its end."""

    def __init__(self, spec: Spec, agent: Any, obs: dict[str, np.ndarray]) -> None:
        self.spec, self.agent, self.observations = spec, agent, [obs]
        self.chosen: list[dict[str, Any]] = []
        self.rewards: list[float] = []
        self._earned = 0.0
        self.terminated, self.has_final = False, True
        self.final_mask: np.ndarray | None = None

    def hear(self, after: GroupStep, column: int) -> None:
        """What came of its last action, which is complete once the agent is present again."""
        self._earned += after.reward[column]
        if after.present is not None and not after.present[column]:
            return
        self.observations.append(_row(after.obs, column))
        self.rewards.append(self._earned)
        self._earned = 0.0
        self.terminated = bool(after.terminated[column])
        self.has_final = after.unobserved is None or not after.unobserved[column]
        is_filler = after.unmasked is not None and after.unmasked[column]
        self.final_mask = None if after.mask is None or is_filler else after.mask[column].copy()

    def track(self) -> Track:
        """The episode as arrays. A last action that got no reward and observation is left out."""
        obs, chosen = (
            map_arrays(lambda *rows: np.stack(rows), *series)
            for series in (self.observations, self.chosen[: len(self.rewards)])
        )
        chosen["continuous"] = chosen["continuous"].clip(*self.spec.limits)
        reward = np.array(self.rewards, dtype=np.float32)
        return Track(
            self.agent,
            obs,
            reward=reward,
            terminated=self.terminated,
            has_final=self.has_final,
            final_mask=self.final_mask,
            **chosen,
        )


class Recorder:
    """Keeps each agent's episodes, by environment, until it is told to `forget` them."""

    def __init__(self, env_spec: EnvSpec) -> None:
        self.env_spec = env_spec
        self.episodes: dict[int, dict[Any, list[_AgentEpisode]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def add(self, step: "Step") -> None:
        for group, spec in self.env_spec.groups.items():
            before, after = step.before.groups[group], step.after.groups[group]
            choice = step.choices[group]
            continuous = choice.continuous.astype(np.float32, copy=False)
            chosen = {"mask": before.mask, "continuous": continuous, "discrete": choice.discrete}
            for column in range(len(before.live)):
                copy, index = divmod(column, len(spec.agents))
                env = copy % len(step.before.live)
                if self.env_spec.is_scene:
                    env = place_of(self.env_spec.groups, group, column)
                episodes = self.episodes[env][group, column]
                if before.live[column] and before.first[column]:
                    episodes.append(
                        _AgentEpisode(spec, spec.agents[index], _row(before.obs, column))
                    )
                if before.live[column]:
                    episodes[-1].chosen.append(_row(chosen, column))
                waiting = episodes and len(episodes[-1].chosen) > len(episodes[-1].rewards)
                if waiting:
                    episodes[-1].hear(after, column)

    def tracks(self, env: int) -> list[Track]:
        return [track for _, track in self.tracks_by_group(env)]

    def tracks_by_group(self, env: int) -> list[tuple[str, Track]]:
        return [
            (group, one.track())
            for (group, _), episodes in self.episodes[env].items()
            for one in episodes
            if one.rewards
        ]

    def forget(self, env: int) -> None:
        self.episodes.pop(env, None)


def _row(arrays: dict[str, Any], column: int) -> dict[str, Any]:
    return map_arrays(lambda array: array[column].copy(), arrays)
