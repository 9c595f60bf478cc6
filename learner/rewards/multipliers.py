"""Lagrange multipliers that hold episodes' costs under limits, by PID control (Stooke et al. 2020).

The published gains suit one limit and one scale of rewards. Here the error is counted in deviations
of the episodes' costs, and the controller sets the multiplier's logarithm, so no unit matters.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

PROPORTIONAL, INTEGRAL, LARGEST_ERROR = 0.3, 0.6, 2.0
# The derivative only holds the integral back: where the cost's trend would reach the aim within so
# many steps of the controller. A policy needs time to follow, and the integral would overshoot.
LOOKAHEAD = 10
# Where the error changes its sign, the integral goes half of the way back to its value at the last
# such turn. Its gain is divided by one more than the turns so far (Kesten 1958), of which each step
# forgets this share. So a swinging cost settles.
FORGETTING = 0.07
# Beyond this many turns the cost swings at nearly every step, and the proportional gain falls too.
MANY_TURNS = 4
# A multiplier grows linearly up to about the first, and exponentially from there to the last.
SMALL, START, LARGEST = 0.02, 1.0, 200.0
# A step of the controller waits for this many episodes.
FEWEST_EPISODES = 4
# The share of the running variance and trend that each step replaces.
RATE = 0.7
# Costs that hardly vary count as if their deviation were this share of the limit.
SMALLEST_DEVIATION = 0.2
# It aims under the limit, or half of all evaluations would break it: by this many deviations, but
# at most by this share of the limit.
MARGIN, LARGEST_MARGIN = 0.4, 0.15
STATE = "values integral at_turn turns error mean variance trend moments steps"


class Multipliers:
    """`values [K]` say how many typical rewards one typical cost of each constraint is worth.

    It works on the host, and only from what every learner is sent, so several learners agree.
    The controller takes a step at most once in each `period` of environment steps.
    """

    def __init__(self, limits: Mapping[str, float], period: float) -> None:
        self.limits = np.array(list(limits.values()), float)
        self._period = period
        self.values = np.full(len(limits), START)
        self.integral = self.at_turn = np.log1p(self.values / SMALL)
        self.turns = self.error = self.variance = self.trend = np.zeros(len(limits))
        self.mean: np.ndarray | None = None
        # Since the controller's last step: the sums of the costs to the powers 0, 1 and 2.
        self.moments, self.steps = np.zeros((3, len(limits))), 0

    def add(self, costs: np.ndarray, steps: int) -> None:
        """`costs [episodes, K]` are those of the episodes that ended in so many `steps`."""
        self.moments = self.moments + [(costs**power).sum(0) for power in range(3)]
        self.steps += steps
        if self.moments[0, 0] >= FEWEST_EPISODES and self.steps >= self._period:
            _, mean, square = self.moments / self.moments[0]
            self._follow(mean, np.maximum(square - mean**2, 0))
            self._control(self._error_of(mean), self._error_of(mean + LOOKAHEAD * self.trend))
            self.moments, self.steps = np.zeros_like(self.moments), 0

    def _follow(self, mean: np.ndarray, variance: np.ndarray) -> None:
        if self.mean is None:
            self.variance = variance
        else:
            self.variance = self.variance + RATE * (variance - self.variance)
            self.trend = self.trend + RATE * (mean - self.mean - self.trend)
        self.mean = mean

    def _error_of(self, cost: np.ndarray) -> np.ndarray:
        size = np.abs(self.limits)
        deviation = np.hypot(np.sqrt(self.variance), SMALLEST_DEVIATION * size)
        gap = cost - self.limits + np.minimum(MARGIN * deviation, LARGEST_MARGIN * size)
        error: np.ndarray = np.divide(gap, deviation, out=np.sign(gap), where=deviation > 0)
        return error.clip(-LARGEST_ERROR, LARGEST_ERROR)

    def _control(self, error: np.ndarray, error_ahead: np.ndarray) -> None:
        turned, most = error * self.error < 0, np.log1p(LARGEST / SMALL)
        self.turns = (1 - FORGETTING) * self.turns + turned
        integral = np.where(turned, (self.integral + self.at_turn) / 2, self.integral)
        self.at_turn = np.where(turned, integral, self.at_turn)
        lasting = error_ahead.clip(np.minimum(error, 0), np.maximum(error, 0))
        self.integral = (integral + INTEGRAL * lasting / (1 + self.turns)).clip(0, most)
        gain = PROPORTIONAL / np.maximum(self.turns / MANY_TURNS, 1)
        self.values = SMALL * np.expm1((self.integral + gain * error).clip(0, most))
        self.error = error

    def to_arrays(self) -> dict[str, Any]:
        """No array is changed in place, so these need no copies."""
        return {name: getattr(self, name) for name in STATE.split()}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        for name in STATE.split():
            setattr(self, name, arrays[name])
