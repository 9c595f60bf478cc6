"""Writes one group's steps into a Batch, in numpy arrays or in a device's tensors."""

from functools import partial
from typing import Any

import numpy as np

from policies.action_selection import Choice
from policies.parts import snapshot
from rollout.arrays import arange, library, where, widened, zeros
from rollout.batch import Array, Batch, leaves, map_arrays
from rollout.envs.base import GroupStep
from rollout.inference import RecurrentState
from rollout.stored_memory import StoredMemory


class Buffer:
    """A column is an agent's own time: it moves on by a row whenever the agent is heard of.

    `at` is the row of each column's latest observation. It is one number for as long as all move
    together, and a step is then a plain write. With `joint`, a column also moves while its agent
    waits, so that a team's rows stay side by side, and stops only while its team is paused.

    It is `full` when one column has `unroll` rows. The others are padded, and each column's latest
    observation opens the next batch. On a device the host cannot see `at`, so it counts steps, and
    the rows beyond `unroll` open the next batch too.
    """

    def __init__(self, unroll: int, row: Batch, joint: bool) -> None:
        """`row` is row 0, as arrays `[N, ...]`. Of what follows a choice, it gives the shapes."""
        self.unroll, self.joint = unroll, joint
        self._on_host = isinstance(row.live, np.ndarray)
        widths = (array.shape[1] for array in (row.memory, row.continuous, row.discrete))
        self._remembers, self._has_continuous, self._has_discrete = map(bool, widths)
        room = unroll + 3 if self._on_host else 2 * unroll + 3  # a step may fill two rows
        self.memory = StoredMemory(row.memory, unroll, room)
        row = row._replace(memory=None)
        self.rows = map_arrays(lambda one: zeros(one, room, *one.shape), row)
        self.unobserved = zeros(row.live, room, len(row.live))
        self.at: Any = 0
        self.furthest = 0
        self._columns = arange(row.live, len(row.live))
        self._under_way: Any = None  # the last step's choice, reward and info
        self._paused_choice: Any = False  # who chose in a row that its team has not left yet
        map_arrays(partial(_put, 0), _seen(self.rows), _seen(row))

    @property
    def full(self) -> bool:
        return self.furthest >= self.unroll

    def write(
        self, before: GroupStep, choice: Choice, after: GroupStep, state: RecurrentState
    ) -> None:
        """One step: who chose or waited `before`, what they chose, and what came of it."""
        live, waiting = before.live, before.waiting
        if (count := len(after.live)) > len(live):
            self._widen(count)
            wider = partial(widened, count=count)
            live, waiting, choice = (
                wider(live),
                map_arrays(wider, waiting),
                map_arrays(wider, choice),
            )
        reward, info, playing = after.reward, after.info, live
        if waiting is not None:
            choice, reward, info = self._with_under_way(waiting, choice, reward, info)
            playing = live | waiting
        if not self.joint:
            live = playing if after.present is None else playing & after.present
        elif after.paused is not None:
            if waiting is not None:
                live = live | (waiting & widened(self._paused_choice, len(live)))
            live, self._paused_choice = live & ~after.paused, live & after.paused
        self._under_way = choice, reward, info

        rows, cells = self.rows, self._cells(self.at)
        rows.live[cells] = live
        rows.reward[cells] = reward
        rows.terminated[cells] = after.terminated & playing
        if self._has_continuous:
            rows.continuous[cells] = choice.continuous
        if self._has_discrete:
            rows.discrete[cells] = choice.discrete
        if choice.log_prob is not None:
            rows.log_prob[cells] = choice.log_prob
        if rows.extras or rows.info:
            map_arrays(partial(_put, cells), rows.extras, choice.extras)
            map_arrays(partial(_put, cells), info and rows.info, info)  # none after a crash
        if after.unobserved is not None:
            self.unobserved[cells] = after.unobserved & live
        self.furthest += 1
        self.observe(after, state)

    def complete(self, live: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Moves on over steps that were written straight into `rows`, and returns who was live.

        `live [N]` says who was in the first, and `ended [steps, N]` whose episodes they ended.
        """
        rows, start, end = self.rows, self.at, self.at + len(ended)
        rows.live[start], rows.live[start + 1 : end] = live, ~ended[:-1]
        played = rows.live[start:end]
        rows.first[start + 1 : end + 1] = ~played
        rows.reward[start:end] *= played
        rows.terminated[start:end] &= played
        self.at = self.furthest = end
        return played

    def _with_under_way(
        self, waiting: Array, choice: Choice, reward: Array, info: Any
    ) -> tuple[Choice, Array, Any]:
        """The action of an agent that waits goes on, and in its own time collects what comes."""
        chosen, earned, told = self._under_way
        choice = choice._replace(log_prob=None) if chosen.log_prob is None else choice
        choice = map_arrays(lambda new, old: where(waiting, old, new), choice, chosen)
        if self.joint:
            return choice, reward, info

        def add(new: Array, old: Array) -> Array:
            return where(waiting, new + old, new)

        return choice, add(reward, earned), map_arrays(add, info, told)

    def observe(self, step: GroupStep, state: RecurrentState) -> None:
        """Opens the next row of the columns that move. The row before stays as it is, so unless
        `write` has completed it, it holds a final observation.
        """
        if len(step.live) > len(self._columns):
            self._widen(len(step.live))
        at, moving = self.at + 1, step.present
        if self.joint:
            moving = None if step.paused is None else ~step.paused
        self.at = at if moving is None else self.at + moving
        # On a device, a column that does not move writes its next row too, which nothing reads.
        rows, cells = self.rows, self._cells(at)
        some: Any = ...
        if moving is not None and self._on_host:
            some = moving.nonzero()[0]
            cells = self.at[some], some
        for name, part in step.obs.items():
            rows.obs[name][cells] = part[some]
        rows.first[cells] = step.first[some]
        if rows.mask is not None and step.mask is not None:
            rows.mask[cells] = step.mask[some]
        if self._remembers:
            self.memory.write(self.at, state.memory, moving)
            rows.previous_continuous[cells] = state.continuous[some]
            rows.previous_discrete[cells] = state.discrete[some]
        if self.joint and rows.waits is not None and step.waiting is not None:
            rows.waits[cells] = step.waiting[some]
        if self._on_host:
            self.furthest = self.at if type(self.at) is int else int(self.at.max())

    def _cells(self, at: Any) -> Any:
        """The index of these rows, one for each column."""
        return at if type(at) is int else (at, self._columns)

    def _widen(self, count: int) -> None:
        """Adds columns for more pooled agents."""
        had, wider = len(self._columns), partial(widened, count=count)
        self.rows = map_arrays(partial(wider, axis=1), self.rows)
        self.unobserved = wider(self.unobserved, axis=1)
        self.memory.widen(count)
        if self.rows.mask is not None:
            self.rows.mask[0, had:] = True
        self.at, self._columns = wider(self.at + np.zeros(had, int)), np.arange(count)
        if self._under_way:
            self._under_way = [map_arrays(wider, one) for one in self._under_way]

    def take(self) -> tuple[Batch, Array]:
        """The rows `[T(+1), N, ...]`, and which of them led to no observation, `[T, N]`.

        This is the only call that waits for a device.
        """
        old, unobserved, unroll = self.rows, self.unobserved, self.unroll
        self.rows = map_arrays(lambda rows: zeros(rows, *rows.shape), old)
        self.unobserved = zeros(unobserved, *unobserved.shape)
        if type(self.at) is int and self.at == unroll:
            self.at = self.furthest = 0
            memory = self.memory.take(unroll)
            map_arrays(lambda new, rows: _put(0, new, rows[unroll]), _seen(self.rows), _seen(old))
        else:
            at = snapshot(self.at + 0 * self._columns)
            memory = self.memory.take(np.minimum(at, unroll))
            self._carry([*leaves(old), unobserved], at)
            self._pad(old, at)
        seen = map_arrays(lambda rows: rows[: unroll + 1], _seen(old))
        batch = map_arrays(lambda rows: rows[:unroll], old)._replace(
            obs=seen["obs"],
            mask=seen["mask"],
            first=seen["first"],
            waits=seen["waits"],
            memory=memory,
            previous_continuous=old.previous_continuous[:1],
            previous_discrete=old.previous_discrete[:1],
        )
        return batch, unobserved[:unroll]

    def _carry(self, old: list[Array], at: np.ndarray) -> None:
        """Each column begins the next batch with its latest row, or with all from `unroll` on."""
        start = np.minimum(at, self.unroll)
        ahead = at - start
        self.furthest = int(ahead.max())
        row, column = np.nonzero(np.arange(self.furthest + 1)[:, None] <= ahead)
        for new, rows in zip([*leaves(self.rows), self.unobserved], old, strict=True):
            new[row, column] = rows[start[column] + row, column]
        if self.furthest == ahead.min():
            self.at = self.furthest
        else:
            self.at = self.at - library(self.at).clip(self.at, None, self.unroll)

    def _pad(self, rows: Batch, at: np.ndarray) -> None:
        """A short column repeats its latest observation, in rows that are not live."""
        row, column = np.nonzero(np.arange(self.unroll)[:, None] >= at)
        latest = at[column], column
        for array in leaves(rows.obs) + leaves(rows.mask):
            array[row + 1, column] = array[latest]
        rows.first[row + 1, column] = False
        if rows.waits is not None:  # a replay reads on into the next batch
            rows.waits[row, column] = True
            rows.continuous[row, column] = rows.previous_continuous[latest]
            rows.discrete[row, column] = rows.previous_discrete[latest]


def _seen(batch: Batch) -> dict[str, Any]:
    """The fields that are known when a row is opened."""
    return {name: getattr(batch, name) for name in _SEEN}


_SEEN = "obs", "mask", "first", "waits", "previous_continuous", "previous_discrete"


def _put(cells: Any, rows: Array, values: Array) -> None:
    rows[cells] = values
