"""Logged episodes, drawn in the form in which the replay gives its own."""

import numpy as np
import torch

from policies.config import ModelConfig
from policies.spec import AGENT_PART, CLOCK_PART, EnvSpec
from rollout.batch import Batch, Demos, MultiAgentBatch, leaves, map_arrays


class Dataset:
    """A draw has `window` steps. With memory it begins blank, and `burn_in` of them only warm it.

    Agents are drawn apart from each other, so the steps side by side are not those of one moment.
    """

    def __init__(
        self,
        demos: dict[str, Demos],
        env_spec: EnvSpec,
        config: ModelConfig,
        window: int,
        burn_in: int,
        seed: int,
    ) -> None:
        self.config, self.window, self.burn_in = config, window, burn_in
        self.with_clock = config.clock
        self._agents = {group: len(env_spec.groups[group].agents) for group in demos}
        self.row_bytes = sum(
            self._agents[group] * array[0].nbytes
            for group, own in demos.items()
            for array in leaves(own)
        )
        self._rng = np.random.default_rng(seed)
        self._use(demos)

    def extend(self, other: "Dataset") -> None:
        """From now on, the episodes of `other` are drawn too."""
        self._use(map_arrays(lambda *arrays: np.concatenate(arrays), self.demos, other.demos))

    def _use(self, demos: dict[str, Demos]) -> None:
        self.demos = demos
        self._firsts = {group: np.flatnonzero(own.first) for group, own in demos.items()}
        self._steps = {g: _steps_by_agent(own, self._agents[g]) for g, own in demos.items()}

    def draw(self, count: int) -> MultiAgentBatch:
        """`[window(+1), count, A, ...]`, on the CPU."""
        groups = {group: self._batch(group, count) for group in self.demos}
        live = np.any([batch.live.any(2) for batch in groups.values()], axis=0)
        return map_arrays(torch.from_numpy, MultiAgentBatch(groups, {}, live, np.zeros_like(live)))

    def rewards(self, group: str, count: int, length: int) -> tuple[torch.Tensor, ...]:
        """`terminated`, `live` and `reward` of `count` stretches, `[length, count, 1]`."""
        own = self.demos[group]
        rows = self._rng.integers(len(own.live), size=(count, 1)) + np.arange(length)[:, None, None]
        arrays = own.terminated, own.live, own.reward
        return tuple(torch.from_numpy(array.take(rows, mode="wrap")) for array in arrays)

    def _batch(self, group: str, count: int) -> Batch:
        own, remembered = self.demos[group], self.config.remembered
        drawn = [
            steps[self._rng.integers(len(steps), size=count)]
            if len(steps)
            else np.zeros(count, int)
            for steps in self._steps[group]
        ]
        row = np.arange(self.window + 1)[:, None, None]
        seen = (np.stack(drawn, axis=1) - self.burn_in + row) % len(own.live)
        acted, before = seen[:-1], seen[:1] - 1
        obs = {name: part.take(seen, 0) for name, part in own.obs.items() if name != AGENT_PART}
        if self.with_clock:
            firsts = self._firsts[group]
            clock = seen - firsts[firsts.searchsorted(seen, "right") - 1]
            obs[CLOCK_PART] = clock[..., None].astype(np.float32)
        first, live = own.first[seen], own.followed[acted]
        if len(drawn) > 1:  # the next episode may be another agent's
            live &= own.obs[AGENT_PART][acted, 0] == np.arange(len(drawn))
        if self.burn_in:
            live &= (row[:-1] >= self.burn_in) | np.logical_or.accumulate(first[:-1])
        previous = [array[before] for array in (own.continuous, own.discrete)]
        return Batch(
            obs=obs,
            mask=None if own.mask is None else own.mask.take(seen, 0),
            first=first,
            live=live,
            continuous=own.continuous.take(acted, 0),
            discrete=own.discrete.take(acted, 0),
            log_prob=None,
            reward=np.where(live, own.reward[acted], 0),
            terminated=own.terminated[acted],
            memory=np.zeros((*before.shape, remembered), np.float32),
            previous_continuous=previous[0] if remembered else previous[0][..., :0],
            previous_discrete=previous[1] if remembered else previous[1][..., :0],
        )


def _steps_by_agent(demos: Demos, agents: int) -> list[np.ndarray]:
    owner = demos.obs[AGENT_PART][:, 0] if agents > 1 else 0
    return [np.flatnonzero(demos.followed & (owner == agent)) for agent in range(agents)]
