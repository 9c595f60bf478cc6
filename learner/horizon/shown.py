"""Finds a time limit that the observation counts up or down to, and ends episodes there.

A truncation is bootstrapped from its final observation. If that shows a time at which nothing is
ever chosen, no target ever corrects its value, and the policy would prepare for a future that was
made up. A limit that the agent can see is part of the task (Pardo et al. 2018).
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from learner.horizon.clock import on_host
from policies.spec import EnvSpec
from rollout.batch import Array, Batch, MultiAgentBatch, Rollout

# It is decided from this many truncations. The time runs alike in all copies, so a few show it.
ENDINGS, COPIES = 16, 8
NOTICE = (
    "The observation shows the time left until episodes are truncated. So that limit is taken as "
    "part of the task, and values are not bootstrapped beyond it."
)


class ShownLimit:
    """For a single agent. The limit shows in an entry of a vector that all truncations share, and
    that lies beyond all of that entry's values in the rows before, which are not all alike.
    """

    def __init__(self, env_spec: EnvSpec) -> None:
        (self._group, spec), *_ = env_spec.groups.items()
        parts = spec.parts if env_spec.kind == "single" and not env_spec.pooled else ()
        self._sizes = {part.name: part.stored_shape[0] for part in parts if part.kind == "vector"}
        self._env_version = 0
        self._begin()

    def _begin(self) -> None:
        self._is_watching = bool(self._sizes)
        self._finals: list[np.ndarray] = []
        self._extremes: list[np.ndarray] = []
        self._found: tuple[str, int, float] | None = None  # the part, its entry and the value

    def watch(self, rollouts: Sequence[Rollout]) -> list[tuple[int, str]]:
        """Returns what the user should know, as log levels and messages."""
        for rollout in rollouts if self._sizes and rollouts[0].rows.groups else ():
            batch = rollout.rows.groups[self._group]
            has_moved = self._found and (batch.live & self._at_limit(batch)[:-1]).any()
            if has_moved or rollout.env_version > self._env_version:
                self._env_version = rollout.env_version
                self._begin()
            if self._is_watching:
                self._add(batch)
        if not self._is_watching or len(self._finals) < ENDINGS or not self._extremes:
            return []
        finals, (low, high), self._is_watching = np.array(self._finals), self._extremes, False
        is_beyond = (finals[0] < low) | (finals[0] > high)
        entries = np.flatnonzero((finals == finals[0]).all(0) & is_beyond & (low < high))
        if not len(entries):
            return []
        places = [(name, entry) for name, size in self._sizes.items() for entry in range(size)]
        name, entry = places[entries[0]]
        self._found = name, entry, float(finals[0, entries[0]])
        return [(logging.INFO, NOTICE)]

    def _add(self, batch: Batch) -> None:
        live, first, terminated = map(on_host, (batch.live, batch.first, batch.terminated))
        # A final observation has a row of its own, and the next episode begins after it.
        is_final = live[:-1] & ~terminated[:-1] & ~live[1:] & first[2:]
        if is_final.any():
            time, copy, agent = np.argwhere(is_final)[:ENDINGS].T
            self._finals += list(self._entries(batch, (time + 1, copy, agent)))
        acted = self._entries(batch, np.s_[:-1, :COPIES])[live[:, :COPIES]]
        if len(seen := np.vstack([*self._extremes, acted])):
            self._extremes = [seen.min(0), seen.max(0)]

    def _entries(self, batch: Batch, at: Any) -> np.ndarray:
        return np.concatenate([on_host(batch.obs[name][at]) for name in self._sizes], axis=-1)

    def _at_limit(self, batch: Batch) -> Array:
        assert self._found
        name, entry, value = self._found
        return batch.obs[name][..., entry] == value

    def ended(self, rows: MultiAgentBatch) -> MultiAgentBatch:
        """With the steps that reach the limit as terminations."""
        if self._found is None:
            return rows
        batch = rows.groups[self._group]
        ends = batch.live & self._at_limit(batch)[1:]
        groups = {self._group: batch._replace(terminated=batch.terminated | ends)}
        return rows._replace(groups=groups, terminated=rows.terminated | ends[..., 0])
