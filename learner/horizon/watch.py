"""Finds a step at which episodes terminate, and whose nearness the observation does not show.

It is asked for two things. Terminations must pile up at that step, or shortly before it. And what
is observed before them must be mistakable for what is observed earlier in an episode.
"""

import math

import numpy as np

from learner.horizon.clock import on_host
from rollout.batch import Batch, Demos, leaves

# A pile lies in this last share of the steps up to its horizon. It has at least `ENDINGS`, and
# `PILE_UP` times as many as the steps on both sides of it. The first episodes to end are the short
# ones, so those that have passed it and are still under way count as ending just after it.
WIDTH, ENDINGS, PILE_UP = 0.2, 16, 3
# Where nothing shows the time, about half of the endings look most like an earlier step.
MISTAKABLE = 0.25


class HorizonWatch:
    """`horizon` is the longest hidden one that one group's episodes have had, or 0."""

    def __init__(self, horizon: int = 0) -> None:
        self.horizon = horizon
        self._lengths = np.zeros(0, np.int64)  # how many episodes terminated at each
        self._passed = np.zeros(0, np.int64)  # and how many went on from each
        self._ended, self._look_at = 0, ENDINGS
        self._suspect = 0
        self._cleared: dict[int, int] = {}  # by suspect, how many episodes had ended then
        self._last: list[np.ndarray] = []
        self._earlier: list[np.ndarray] = []
        self._rng = np.random.default_rng(0)  # so that several learners find the same

    def add(self, rows: Batch | Demos, clock: np.ndarray) -> None:
        """`clock` has the shape of `rows.live`."""
        ends = on_host(rows.terminated) & (live := on_host(rows.live))
        passes = live & ~ends
        passes[:-1] &= live[1:]
        self._passed = _counted(self._passed, clock[passes] + 1)
        if len(lengths := clock[ends] + 1):
            self._count(lengths)
        if self._suspect:
            self._compare(rows, clock + 1, ends, live & ~ends)

    def _count(self, lengths: np.ndarray) -> None:
        self._lengths, self._ended = _counted(self._lengths, lengths), self._ended + len(lengths)
        if self._ended >= self._look_at:
            self._look_at = self._ended + max(ENDINGS, self._ended // 16)
            if (suspect := self._longest_pile()) != self._suspect:
                self._suspect, self._last, self._earlier = suspect, [], []

    def _longest_pile(self) -> int:
        """One that was cleared is looked at again after twice as many episodes."""
        lengths, up_to = np.flatnonzero(self._lengths), self._lengths.cumsum()
        shares = np.array([1 - 2 * WIDTH, 1 - WIDTH, 1, 1 + WIDTH])[:, None]
        edges = np.floor(shares * lengths).astype(int)
        edges[-1] += 2  # the first way out of a maze is a pile too, with the next two steps later
        before, pile, after = np.diff(up_to.take(edges, mode="clip"), axis=0)
        passed = np.append(self._passed, 0).take(edges[2:], mode="clip")
        after = np.maximum(after, passed[0] - passed[1])
        is_pile = (pile >= ENDINGS) & (pile >= PILE_UP * (before + after))
        for length in lengths[is_pile & (lengths > max(self.horizon, 1))][::-1].tolist():
            if self._ended >= 2 * self._cleared.get(length, 0):
                return length
        return 0

    def _compare(
        self, rows: Batch | Demos, length: np.ndarray, ends: np.ndarray, goes_on: np.ndarray
    ) -> None:
        suspect, begin = self._suspect, math.floor((1 - WIDTH) * self._suspect)
        last = ends & (length > begin) & (length <= suspect)
        earlier = goes_on & (length > begin // 2) & (length <= begin)
        self._last = (self._last + self._sample(rows, last, ENDINGS))[-ENDINGS:]
        # Copies may run in step, so a short rollout gives only its share of the earlier rows.
        share = min(math.ceil(2 * ENDINGS * len(length) / begin), ENDINGS)
        self._earlier = (self._earlier + self._sample(rows, earlier, share))[-ENDINGS:]
        if len(self._last) == len(self._earlier) == ENDINGS:
            if _mistakable(np.array(self._last), np.array(self._earlier)):
                self.horizon = suspect
            self._cleared[suspect] = self._ended
            self._suspect, self._last, self._earlier = 0, [], []

    def _sample(self, rows: Batch | Demos, among: np.ndarray, most: int) -> list[np.ndarray]:
        """All that some of the rows show, as vectors. Sums count too, as of the jobs done."""
        places = np.argwhere(among)
        if not len(places):
            return []
        index = tuple(self._rng.permutation(places)[:most].T)
        parts = [on_host(part[index]) for part in leaves(rows.obs | {"#mask": rows.mask})]
        parts = [part.reshape(len(part), -1).astype(np.float64) for part in parts]
        return list(np.hstack([*parts, *(part.sum(1, keepdims=True) for part in parts)]))


def _counted(counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`counts` by length, with these added."""
    added = np.bincount(lengths, minlength=len(counts))
    added[: len(counts)] += counts
    return added


def _mistakable(last: np.ndarray, earlier: np.ndarray) -> bool:
    """Neither one entry, as a counter would, nor all together set the `last` rows apart."""
    if ((last.min(0) > earlier.max(0)) | (last.max(0) < earlier.min(0))).any():
        return False
    rows = np.concatenate([last, earlier])
    rows /= rows.std(0) + 1e-30
    distances = np.array([np.square(rows - row).sum(1) for row in rows[: len(last)]])
    np.fill_diagonal(distances, np.inf)
    to_last, to_earlier = distances[:, : len(last)].min(1), distances[:, len(last) :].min(1)
    return bool((to_earlier <= to_last).mean() >= MISTAKABLE)
