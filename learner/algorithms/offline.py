"""What cql and offline_iql share: they know how well the logs cover each action."""

from typing import Any

import numpy as np
from torch import nn

from learner.algorithms.base import Context, Samples
from learner.algorithms.off_policy import ReplayUpdate
from learner.coverage import COVERAGE_PART, Coverage, Covered, horizon_of
from rollout.batch import map_arrays


class OfflineUpdate(ReplayUpdate):
    """A group is in `coverage` unless `prior_steps` is None. `value_range` then has its least and
    greatest possible value.
    """

    settings: Any

    def __init__(self, context: Context, settings: Any, **target: Any) -> None:
        super().__init__(context, settings, **target)
        self.coverage: Any = nn.ModuleDict()
        self.value_range: dict[str, tuple[float, float]] = {}
        for group, policy in self.model.policies.items() if settings.prior_steps else ():
            parts = [one.demos[group] for one in (context.data, context.held_out) if one]
            demos = map_arrays(lambda *arrays: np.concatenate(arrays), *parts)
            horizon, rewards = horizon_of(demos, settings.gamma), demos.reward[demos.live]
            ends = [float(one) * n for one in (rewards.min(), rewards.max()) for n in (1, horizon)]
            self.value_range[group] = min(ends), max(ends)
            coverage = Coverage(demos, policy.spec, horizon, policy.memory_size > 0)
            self.coverage[group] = coverage
            rows = np.split(coverage.part, [len(parts[0].live)])
            for own, part in zip(parts, rows, strict=False):
                own.obs[COVERAGE_PART] = part

    def covered(self, group: str, samples: Samples) -> Covered:
        return self.coverage[group].forward(samples.inputs.obs[COVERAGE_PART])
