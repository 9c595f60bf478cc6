"""Holds what the learner computes of goals to what the environments really did."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from policies.errors import UsageError

# From achieved and desired goals as they are stored, `[N, ...]`, to `[N]`.
OfGoals = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Rounding at a goal's edge explains neither this many steps, nor this share of those at a goal.
FEWEST_WRONG, SHARE_WRONG = 8, 0.05
# Steps are judged in runs of at least this many, so that a late change shows as an early one does.
STEPS_JUDGED, GOALS_JUDGED = 32, 500
# What most steps pay apart from their goal may be up to this share of the goal's reward.
LARGEST_ASIDE = 0.25
FIX = (
    "They must follow from the two goals alone, and be the same in every episode. Keep a tolerance "
    "or a scale fixed, or put it into the goals. Take out a wrapper that changes rewards."
)


class GoalWatch:
    """`levels` are a sparse reward's two values, away from the goal and at it.

    Without the environment's `terminated`, a step ends its episode if its reward is one that has
    only ever been seen to. Until a sparse goal has been reached, it is taken to end one.
    """

    def __init__(
        self, reward: OfGoals, terminated: OfGoals | None, levels: tuple[float, float] | None
    ) -> None:
        self.reward, self._terminated, self._levels = reward, terminated, levels
        self._highest_going_on, self._lowest_ending = -np.inf, levels[1] if levels else np.inf
        self._steps = self._differing = self._at_goal = self._wrong = 0
        self._aside = np.inf, -np.inf  # the range of what steps far from their goal paid besides

    def ends(self, reached: np.ndarray, wanted: np.ndarray, reward: np.ndarray) -> np.ndarray:
        """`reward` is that of these goals."""
        if self._terminated:
            return self._terminated(reached, wanted)
        return reward >= self._lowest_ending

    def add(
        self, reached: np.ndarray, wanted: np.ndarray, paid: np.ndarray, ended: np.ndarray
    ) -> None:
        """Takes real steps, and refuses an environment that contradicts its own functions."""
        if len(paid):
            computed = self.reward(reached, wanted)
            self._follow_endings(computed, ended)
            self._compare_rewards(computed, paid)
            self._compare_goals(computed, paid, self.ends(reached, wanted, computed), ended)

    def _follow_endings(self, computed: np.ndarray, ended: np.ndarray) -> None:
        missed = self._levels[0] if self._levels else -np.inf
        highest = max(self._highest_going_on, computed[~ended].max(initial=missed))
        endings = np.append(computed[ended], self._lowest_ending)
        self._highest_going_on = float(highest)
        self._lowest_ending = float(endings[endings > highest].min(initial=np.inf))

    def _compare_rewards(self, computed: np.ndarray, paid: np.ndarray) -> None:
        """Some steps may pay or cost something apart from their goal."""
        size = self._levels[1] - self._levels[0] if self._levels else np.abs(computed)
        differs = np.abs(paid - computed) > LARGEST_ASIDE * size
        self._steps, self._differing = self._steps + len(paid), self._differing + differs.sum()
        if self._steps < STEPS_JUDGED:
            return
        if self._differing > self._steps / 2 and differs.any():
            at = differs.argmax()
            raise UsageError(
                f"`her` needs compute_reward to give the rewards. A step paid {paid[at]:g}, where "
                f"it gives {computed[at]:g}. {FIX}"
            )
        self._steps = self._differing = 0

    def _compare_goals(
        self, computed: np.ndarray, paid: np.ndarray, ends: np.ndarray, ended: np.ndarray
    ) -> None:
        """What is paid besides the computed reward must be alike near a goal and far from it."""
        is_near = computed > (self._levels[0] if self._levels else np.median(computed))
        at_goal, wrong, aside = ends | is_near, ends & ~ended, paid - computed
        if self._levels:
            miss, hit = self._levels
            other = np.abs(paid - np.where(is_near, miss, hit)) < LARGEST_ASIDE * (hit - miss)
            at_goal, wrong = at_goal | other, wrong | other
        far = aside[~at_goal]
        low, high = self._aside = far.min(initial=self._aside[0]), far.max(initial=self._aside[1])
        if low <= high:
            margin = (high - low) / 10 + 1e-3 * np.abs(computed).max()
            wrong |= is_near & ((aside < low - margin) | (aside > high + margin))
        self._at_goal, self._wrong = self._at_goal + at_goal.sum(), self._wrong + wrong.sum()
        if self._wrong >= max(FEWEST_WRONG, SHARE_WRONG * self._at_goal):
            raise UsageError(
                f"`her` needs compute_reward and compute_terminated to give what steps pay and "
                f"end. They disagree with {self._wrong} of {self._at_goal} steps near a goal. {FIX}"
            )
        if self._at_goal >= GOALS_JUDGED:
            self._at_goal = self._wrong = 0

    def to_arrays(self) -> dict[str, Any]:
        return {"going_on": self._highest_going_on, "ending": self._lowest_ending}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        self._highest_going_on, self._lowest_ending = arrays["going_on"], arrays["ending"]
