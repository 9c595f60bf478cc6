"""Adds up entries of `info` over episodes, as returns add up the rewards."""

from collections.abc import Sequence

import numpy as np

from policies.spec import EnvSpec
from rollout.envs.base import TimeStep

# By name, a number for each agent, as in an Episode's `returns`.
Sums = dict[str, tuple[float, ...]]


class InfoSums:
    """An entry is NaN in a step that did not give it. An episode that never did has no sum."""

    def __init__(self, env_spec: EnvSpec, envs: int, names: Sequence[str]) -> None:
        self.names = names
        self._widths = {group: len(spec.agents) for group, spec in env_spec.groups.items()}
        self._totals = np.zeros((len(names), envs, sum(self._widths.values())))
        self._is_given = np.zeros((len(names), envs), bool)

    def add(self, stepped: np.ndarray, time_step: TimeStep) -> None:
        start = 0
        for group, width in self._widths.items():
            if info := time_step.groups[group].info:  # a simulator that was replaced has none
                values = np.array([info[name] for name in self.names], float)
                values = values.reshape(len(self.names), -1, len(stepped), width)  # by lane
                is_given = (values == values) & stepped[:, None]
                self._totals[..., start : start + width] += values.sum(1, where=is_given)
                self._is_given |= is_given.any((1, 3))
            start += width

    def take(self, env: int, pooled: int | None = None) -> Sums:
        """Those of the episode in `env`. Of so many `pooled` agents, each is their mean."""
        totals = self._totals[:, env]
        if pooled is not None:
            totals = totals.sum(1, keepdims=True) / max(pooled, 1)
        found = zip(self.names, totals.tolist(), self._is_given[:, env], strict=True)
        sums = {name: tuple(own) for name, own, is_given in found if is_given}
        self._totals[:, env], self._is_given[:, env] = 0, False
        return sums
