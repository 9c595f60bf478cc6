"""Logged episodes, drawn as the replay gives its own, or as steps to imitate."""

import warnings

import numpy as np
import torch
from torch import Tensor

from policies.model import Model
from policies.policy import Inputs
from policies.spec import AGENT_PART, CLOCK_PART
from rollout.batch import Array, Batch, Demos, MultiAgentBatch, leaves, map_arrays


class Dataset:
    """A draw has `window` steps. With memory it begins blank, and `burn_in` of them only warm it.

    `draw` is for learning values, and takes only steps whose outcome is known. `steps` and
    `sequences` are for imitation, and take any. They are called within a gradient step, so they
    draw on `device` with torch's generator. All draw with replacement, so a small set serves too.
    """

    def __init__(
        self,
        demos: dict[str, Demos],
        model: Model,
        *,
        window: int = 1,
        burn_in: int = 0,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.window, self.burn_in, self.device = window, burn_in, device
        self.with_clock = model.config.clock
        self._memory_sizes = {group: model.policies[group].memory_size for group in demos}
        self._agents = {group: len(model.env_spec.groups[group].agents) for group in demos}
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
        self.demos, self.tensors = demos, map_arrays(self._as_tensor, demos)
        self._firsts = {group: np.flatnonzero(own.first) for group, own in demos.items()}
        self._followed = {g: _followed_by_agent(own, self._agents[g]) for g, own in demos.items()}
        self._live = {g: self._as_tensor(np.flatnonzero(own.live)) for g, own in demos.items()}

    def _as_tensor(self, array: np.ndarray) -> Tensor:
        """On a CPU it shares the array's memory, which may be read-only."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def steps(self, group: str, count: int) -> Demos:
        """Single steps, `[count, ...]`."""
        return self._at(group, self._live_rows(group, count))

    def sequences(self, group: str, count: int, memory_size: int) -> tuple[Inputs, Demos]:
        """`count` windows as `[window * count, ...]`, and the policy's inputs for them."""
        own, row = self.tensors[group], torch.arange(self.window, device=self.device).unsqueeze(1)
        index = (self._live_rows(group, count) - self.burn_in + row).flatten()
        shown, before = self._at(group, index % len(own.live)), (index - 1) % len(own.live)
        previous = own.continuous[before], own.discrete[before]
        memory = shown.continuous.new_zeros(count, memory_size)
        inputs = Inputs(shown.obs, shown.mask, shown.first, *previous, memory)
        warm = self._is_warm(row, shown.first.view(self.window, count))
        return inputs, shown._replace(live=shown.live & warm.flatten())

    def _live_rows(self, group: str, count: int) -> Tensor:
        rows = self._live[group]
        return rows[torch.randint(len(rows), (count,), device=self.device)]

    def _at(self, group: str, index: Tensor) -> Demos:
        return map_arrays(lambda tensor: tensor.index_select(0, index), self.tensors[group])

    def _is_warm(self, row: Array, first: Array) -> Array:
        """A window's row counts after the burn-in, or once an episode has begun inside it."""
        return (row >= self.burn_in) | (first.cumsum(0) > 0)

    def draw(self, count: int) -> MultiAgentBatch:
        """`[window(+1), count, A, ...]`, on the CPU.

        Agents are drawn apart from each other, so steps side by side are not those of one moment.
        """
        groups = {group: self._batch(group, count) for group in self.demos}
        live = np.any([batch.live.any(2) for batch in groups.values()], axis=0)
        return map_arrays(torch.from_numpy, MultiAgentBatch(groups, {}, live, np.zeros_like(live)))

    def rewards(self, group: str, count: int, length: int) -> tuple[Tensor, ...]:
        """`terminated`, `live` and `reward` of `count` stretches, `[length, count, 1]`."""
        own = self.demos[group]
        rows = self._rng.integers(len(own.live), size=(count, 1)) + np.arange(length)[:, None, None]
        arrays = own.terminated, own.live, own.reward
        return tuple(torch.from_numpy(array.take(rows, mode="wrap")) for array in arrays)

    def _batch(self, group: str, count: int) -> Batch:
        own, remembered = self.demos[group], self._memory_sizes[group]
        drawn = [
            steps[self._rng.integers(len(steps), size=count)]
            if len(steps)
            else np.zeros(count, int)
            for steps in self._followed[group]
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
        if AGENT_PART in own.obs:  # the next episode may be another agent's
            live &= own.obs[AGENT_PART][acted, 0] == np.arange(len(drawn))
        if self.burn_in:
            live &= self._is_warm(row[:-1], first[:-1])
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


def _followed_by_agent(demos: Demos, agents: int) -> list[np.ndarray]:
    """Where agents have no index, each column draws from all their steps."""
    if AGENT_PART not in demos.obs:
        return [np.flatnonzero(demos.followed)] * agents
    owner = demos.obs[AGENT_PART][:, 0]
    return [np.flatnonzero(demos.followed & (owner == agent)) for agent in range(agents)]
