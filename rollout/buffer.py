"""Writes one group's steps into a Batch."""

import numpy as np

from policies.action_selection import Choice
from rollout.batch import Batch, leaves, map_arrays
from rollout.envs.base import GroupStep
from rollout.inference import RecurrentState


def blank_batch(unroll: int, group_step: GroupStep, state: RecurrentState) -> Batch:
    """Rows `[T(+1), N, ...]` that are not live, with masks that allow everything."""

    def rows(like: np.ndarray, count: int = unroll) -> np.ndarray:
        return np.zeros((count, *like.shape), like.dtype)

    parts = state.continuous.shape[1] + state.discrete.shape[1]
    return Batch(
        obs={name: rows(part, unroll + 1) for name, part in group_step.obs.items()},
        mask=None if group_step.mask is None else ~rows(group_step.mask, unroll + 1),
        first=rows(group_step.first, unroll + 1),
        live=rows(group_step.live),
        continuous=rows(state.continuous),
        discrete=rows(state.discrete),
        log_prob=np.zeros((unroll, len(group_step.live), parts), np.float32),
        reward=rows(group_step.reward),
        terminated=rows(group_step.terminated),
        memory=state.memory[None].copy(),
        previous_continuous=state.continuous[None].copy(),
        previous_discrete=state.discrete[None].copy(),
    )


def by_environment(batch: Batch, envs: int) -> Batch:
    """`[T, N, ...]` as `[T, B, A, ...]`."""
    return map_arrays(lambda a: a.reshape(len(a), envs, a.shape[1] // envs, *a.shape[2:]), batch)


class RolloutBuffer:
    """For agents that step together: every step is one row of every column."""

    def __init__(self, unroll: int) -> None:
        self.unroll = unroll

    def start(self, group_step: GroupStep, state: RecurrentState) -> None:
        self.batch, self.row = blank_batch(self.unroll, group_step, state), 0
        self._observe(group_step)

    def write(
        self, before: GroupStep, state: RecurrentState, choice: Choice, after: GroupStep
    ) -> None:
        """One step: what was observed and remembered, what was chosen, and what came of it."""
        batch, row = self.batch, self.row
        if choice.continuous.size:
            batch.continuous[row] = choice.continuous
        if choice.discrete.size:
            batch.discrete[row] = choice.discrete
        if choice.log_prob is not None:
            batch.log_prob[row] = choice.log_prob
        batch.reward[row] = after.reward
        batch.live[row], batch.terminated[row] = _live_and_terminated(before, after)
        self.row += 1
        self._observe(after)

    def _observe(self, group_step: GroupStep) -> None:
        for name, part in group_step.obs.items():
            self.batch.obs[name][self.row] = part
        if self.batch.mask is not None:
            self.batch.mask[self.row] = group_step.mask
        self.batch.first[self.row] = group_step.first

    @property
    def full(self) -> bool:
        return self.row == self.unroll


class RestartBuffer:
    """For a simulator that resets a copy in the step that ends it, which then fills two rows.

    So each column keeps its own time. When one is full, the others repeat their last observation
    in rows that are not live, and the next batch begins with that observation.
    """

    def __init__(self, unroll: int) -> None:
        self.unroll = unroll
        self.batch: Batch
        self.unfinished = np.zeros(0, np.int64)  # columns whose last row is a final observation

    def start(self, group_step: GroupStep, state: RecurrentState) -> None:
        new, self.columns = (
            blank_batch(self.unroll, group_step, state),
            np.arange(len(state.memory)),
        )
        self.rows, carried = np.zeros_like(self.columns), self.unfinished
        if len(carried):

            def carry(to: np.ndarray, of: np.ndarray) -> None:
                to[0, carried] = of[-1, carried]

            for field in _OBSERVED:
                map_arrays(carry, getattr(new, field), getattr(self.batch, field))
            self.rows[carried] = 1
        self.batch, self.unfinished = new, carried[:0]
        self._observe(group_step, slice(None))

    def write(
        self, before: GroupStep, state: RecurrentState, choice: Choice, after: GroupStep
    ) -> None:
        live, terminated = _live_and_terminated(before, after)
        fields = {"live": live, "reward": after.reward, "terminated": terminated}
        at = self._places()
        for field, values in (fields | dict(zip(_CHOSEN, choice, strict=True))).items():
            if values is not None and values.size:
                _put_rows(at, getattr(self.batch, field), values)
        self.rows += 1
        self._observe(after, slice(None))

    def _places(self) -> np.ndarray:
        """Each column's present row, among all `T * N`."""
        return self.rows * len(self.columns) + self.columns

    def restart(self, group_step: GroupStep) -> None:
        """After the final observations, the first ones of the next episodes."""
        has_room = self.rows < self.unroll
        self.unfinished = np.flatnonzero(group_step.first & ~has_room)
        columns = np.flatnonzero(group_step.first & has_room)
        self.rows[columns] += 1
        self._observe(group_step, columns)

    def _observe(self, group_step: GroupStep, columns: np.ndarray | slice) -> None:
        at = self._places()[columns]

        def put(to: np.ndarray, of: np.ndarray) -> None:
            _put_rows(at, to, of[columns])

        for field in _OBSERVED:
            map_arrays(put, getattr(self.batch, field), getattr(group_step, field))

    @property
    def full(self) -> bool:
        return bool(self.rows.max() == self.unroll)

    def pad(self) -> None:
        for row in range(self.rows.min(), self.unroll):
            short = np.flatnonzero(self.rows <= row)
            for array in leaves(self.batch.obs) + leaves(self.batch.mask):
                array[row + 1, short] = array[row, short]


class TurnBuffer:
    """For turn-based games: a column holds only its agent's own decisions.

    A row is completed at that agent's next turn, or at the end. Each column's last row closes this
    batch as its bootstrap and opens the next, with its action if one was chosen.
    """

    def __init__(self, unroll: int) -> None:
        self.unroll = unroll
        self.rows: np.ndarray | None = None

    def start(self, group_step: GroupStep, state: RecurrentState) -> None:
        if self.rows is None:
            self.batch = blank_batch(self.unroll, group_step, state)
            self.rows = np.full(len(group_step.live), -1)
            self.waiting = np.zeros(
                len(group_step.live), dtype=bool
            )  # chose, and has not heard back
            self.then = map_arrays(np.copy, state)  # what those remembered before they chose
            self._observe(group_step)
            return
        pairs = zip(self.then, state, strict=True)
        before = RecurrentState(
            *(np.where(self.waiting[:, None], then, now) for then, now in pairs)
        )
        old, new = self.batch, blank_batch(self.unroll, group_step, before)
        begun, waiting = np.flatnonzero(self.rows >= 0), np.flatnonzero(self.waiting)
        for columns, fields in (begun, _OBSERVED), (waiting, _CHOSEN):

            def carry(to: np.ndarray, of: np.ndarray, columns: np.ndarray = columns) -> None:
                to[0, columns] = of[self.rows[columns], columns]  # type: ignore[index]

            for field in fields:
                map_arrays(carry, getattr(new, field), getattr(old, field))
        self.batch, self.rows = new, np.minimum(self.rows, 0)

    def write(
        self, before: GroupStep, state: RecurrentState, choice: Choice, after: GroupStep
    ) -> None:
        assert self.rows is not None and after.present is not None
        batch, chose = self.batch, np.flatnonzero(before.live)
        for field, values in zip(_CHOSEN, choice, strict=True):
            if values is not None:
                getattr(batch, field)[self.rows[chose], chose] = values[chose]
        for then, now in zip(self.then, state, strict=True):
            then[chose] = now[chose]
        self.waiting[chose] = True
        self.waiting &= ~after.first  # only after a crash does an episode leave one unanswered
        heard = np.flatnonzero(after.present & self.waiting)
        at = self.rows[heard], heard
        batch.live[at] = True
        batch.reward[at], batch.terminated[at] = after.reward[heard], after.terminated[heard]
        self.waiting[heard] = False
        self._observe(after)

    def _observe(self, group_step: GroupStep) -> None:
        assert self.rows is not None and group_step.present is not None
        self.rows += group_step.present
        at = self.rows[group_step.present], np.flatnonzero(group_step.present)

        def put(to: np.ndarray, of: np.ndarray) -> None:
            to[at] = of[at[1]]

        for field in _OBSERVED:
            map_arrays(put, getattr(self.batch, field), getattr(group_step, field))

    @property
    def full(self) -> bool:
        return self.rows is not None and bool(self.rows.max() == self.unroll)


def _live_and_terminated(before: GroupStep, after: GroupStep) -> tuple[np.ndarray, np.ndarray]:
    """Only a step with no successor is terminated and not live, for TimeLimits to settle."""
    if after.unobserved is None:
        return before.live, after.terminated & before.live
    return before.live & ~after.unobserved, (after.terminated | after.unobserved) & before.live


def _put_rows(at: np.ndarray, to: np.ndarray, rows: np.ndarray) -> None:
    """Into `to [T, N, ...]`. numpy moves a row several times quicker as one opaque item."""
    item = np.dtype((np.void, to[0, 0].nbytes))
    rows = np.ascontiguousarray(rows, to.dtype)
    to.reshape(-1).view(item)[at] = rows.reshape(-1).view(item)


_OBSERVED = ("obs", "mask", "first")
_CHOSEN = ("continuous", "discrete", "log_prob")
