"""Decides what becomes of a step that a time limit ends, where no final observation comes with it.

Such a step has no successor to bootstrap from. If it pays as other steps do, it is left out: the
step before it bootstraps from its observation, and every target stays exact. If the limit has a
reward, a cost or observations of its own, it is part of the task, and the step terminates its
episode.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from policies.parts import snapshot
from policies.spec import CLOCK_PART
from rollout.batch import Array, Batch, MultiAgentBatch

# Steps at the limit are compared with others in blocks of this many.
BLOCK = 64
# After this many, only one in so many rollouts is sampled, to save time.
MANY_STEPS, THEN_EVERY = 512, 8
# A difference in the mean reward counts from this many standard errors, and this share of the
# rewards' deviation. A reward that drifts during an episode stays below that share.
STANDARD_ERRORS, SMALLEST_SHARE = 5.0, 0.2


class TimeLimits:
    def __init__(self, costs: Sequence[str] = ()) -> None:
        self._costs = costs
        self._steps: dict[tuple[str, int], _LimitSteps] = {}

    def settle(
        self, rows: MultiAgentBatch, unobserved: Mapping[str, Array], is_team: bool
    ) -> MultiAgentBatch:
        """`unobserved` has by group the live rows that led to no observation, `[T, B, A]`.

        All groups end in the same way, and a team's agents all at once.
        """
        for group, batch in rows.groups.items():
            at_limit = snapshot(unobserved[group])
            live = snapshot(batch.live) & ~at_limit
            costs = [batch.info[name] for name in self._costs] if batch.info else []
            for stream, paid in enumerate([batch.reward, *costs]):
                steps = self._steps.setdefault((group, stream), _LimitSteps())
                steps.add(batch._replace(reward=paid), live, at_limit)
        whole = reduce(operator.or_, [own.any(2) for own in unobserved.values()])
        if is_team:
            unobserved = {g: whole[:, :, None] & batch.live for g, batch in rows.groups.items()}
        pairs = [(group, batch, unobserved[group]) for group, batch in rows.groups.items()]
        if any(steps.differ for steps in self._steps.values()):
            groups = {g: one._replace(terminated=one.terminated | ends) for g, one, ends in pairs}
            return rows._replace(groups=groups, terminated=rows.terminated | whole)
        groups = {group: one._replace(live=one.live & ~ends) for group, one, ends in pairs}
        anyone = reduce(operator.or_, [batch.live.any(2) for batch in groups.values()])
        return rows._replace(groups=groups, live=rows.live & ~whole if is_team else anyone)


class _LimitSteps:
    """Compares one group's steps at the limit with its other steps."""

    def __init__(self) -> None:
        self._usual, self._at_limit = (math.inf, -math.inf), (math.inf, -math.inf)
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []
        self._rollouts = 0
        self._count, self._excess, self._variance = 0, 0.0, 0.0
        self._extremes: list[np.ndarray] = []  # the other steps' lowest and highest entries
        self._rng = np.random.default_rng(0)
        self._mean_differs = self._looks_different = False

    @property
    def differ(self) -> bool:
        """One reward far outside the usual range is enough, as it may be a rare success."""
        if self._usual[0] > self._usual[1]:  # episodes have no other step
            return True
        is_outside = any(_far_outside(x, *self._usual) for x in self._at_limit if math.isfinite(x))
        return is_outside or self._mean_differs or self._looks_different

    def add(self, batch: Batch, live: np.ndarray, at_limit: np.ndarray) -> None:
        reward = snapshot(batch.reward)
        self._usual = _widened(self._usual, reward[live])
        if self._mean_differs or not at_limit.any():
            return
        self._at_limit = _widened(self._at_limit, reward[at_limit])
        self._rollouts += 1
        if self._count < MANY_STEPS or self._rollouts % THEN_EVERY == 0:
            self._sample(batch, live, at_limit)

    def _sample(self, batch: Batch, live: np.ndarray, at_limit: np.ndarray) -> None:
        """Takes steps at the limit, those just before them, and others from anywhere."""
        time, copy, agent = np.argwhere(at_limit[1:] & live[:-1])[:BLOCK].T
        if not len(time):
            return
        before, last = (_rows(batch, (time + later, copy, agent)) for later in (0, 1))
        self._pairs += zip(before, last, strict=True)
        places = self._rng.choice(np.flatnonzero(live), BLOCK)
        anywhere = _rows(batch, np.unravel_index(places, live.shape))
        seen = np.vstack([*self._extremes, before, anywhere])
        self._extremes = [seen.min(0), seen.max(0)]
        if len(self._pairs) >= BLOCK:
            before, last = map(np.array, zip(*self._pairs, strict=True))
            self._pairs = []
            # Entries that set only a few steps apart may do so by chance.
            apart = ((last < self._extremes[0]) | (last > self._extremes[1]))[:, 1:]
            self._looks_different = bool(apart[:, apart.mean(0) >= 0.1].any(1).all())
            self._compare(np.vstack([before, anywhere]), last)

    def _compare(self, others: np.ndarray, last: np.ndarray) -> None:
        """Rows are a reward, and then its action and observation.

        Each `last` step is matched with the nearest of the `others`, so a reward that the
        situation explains is no difference, even if that situation is more frequent at the limit.
        """
        center, spread = others[:, 1:].mean(0), others[:, 1:].std(0)
        known, asked = ((x[:, 1:] - center) / np.where(spread, spread, 1) for x in (others, last))
        distance = np.square(known).sum(1) - 2 * asked @ known.T
        nearest = distance <= distance.min(1, keepdims=True) + 1e-9
        weights = nearest / nearest.sum(1, keepdims=True)
        excess = last[:, 0] - weights @ others[:, 0]
        self._count += len(excess)
        self._excess += excess.sum()
        # A step that is matched several times brings its noise in as often.
        self._variance += excess.var() * (len(excess) + np.square(weights.sum(0)).sum())
        noise = STANDARD_ERRORS * math.sqrt(self._variance)
        rounding = 1e-6 * np.abs(last[:, 0]).max()
        least = max(SMALLEST_SHARE * others[:, 0].std(), rounding) * self._count
        self._mean_differs = bool(abs(self._excess) > max(noise, least))


def _widened(bounds: tuple[float, float], values: np.ndarray) -> tuple[float, float]:
    return float(values.min(initial=bounds[0])), float(values.max(initial=bounds[1]))


def _far_outside(values: Any, low: Any, high: Any) -> Any:
    margin = (high - low) / 2
    return (values < low - margin) | (values > high + margin)


def _rows(batch: Batch, at: tuple[np.ndarray, ...]) -> np.ndarray:
    """`[N, numbers]`: reward, action, and observation but for images and sets."""
    vectors = [part for name, part in batch.obs.items() if part.ndim == 4 and name != CLOCK_PART]
    fields = batch.reward, batch.continuous, batch.discrete, *vectors
    return np.column_stack([snapshot(field[at]) for field in fields]).astype(np.float64)
