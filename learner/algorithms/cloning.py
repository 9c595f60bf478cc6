"""Behavioural cloning: the likelihood of the demonstrated actions.

`Cloning` is the loss, which the learner adds to any algorithm's. `CloningAlone` is `bc`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from learner.algorithms.base import Delivery, GradientStepper, Scalar, Stats
from learner.demos import DemoSampler
from learner.inputs import mean_where
from policies.model import Model
from policies.policy import Inputs
from rollout.batch import MultiAgentBatch

# A squashed policy reaches its bounds only at infinity.
INSIDE = 0.999


@dataclass(frozen=True)
class CloningConfig:
    """`weight` falls to nothing over `steps`, or with None stays."""

    weight: float
    steps: int | None
    minibatch: int
    sequence: int


class Cloning:
    def __init__(
        self, model: Model, demos: Mapping[str, DemoSampler], config: CloningConfig
    ) -> None:
        self.model, self.demos, self.config = model, demos, config
        self.stats: Stats = {}  # of the latest gradient step

    def weight(self, steps: int) -> float:
        return self.config.weight * max(1 - steps / (self.config.steps or float("inf")), 0)

    def loss(self) -> tuple[Tensor, Stats]:
        """On a new minibatch. Q-values are read as the logits of a softmax."""
        size, length, losses = self.config.minibatch, self.config.sequence, []
        for group, demos in self.demos.items():
            policy = self.model.policies[group]
            if policy.memory_size:
                inputs, shown = demos.windows(max(size // length, 1), length, policy.memory_size)
            else:
                shown = demos.rows(size)
                inputs = Inputs(shown.obs, shown.mask)
            target = (
                shown.continuous.clamp(-INSIDE, INSIDE) if policy.squashed else shown.continuous
            )
            surprise = -policy.log_prob(policy.forward(inputs), target, shown.discrete)[0].sum(1)
            losses.append(mean_where(shown.live, surprise))
            stats = {"bc_loss": (surprise.detach(), shown.live)}
        return torch.stack(losses).sum(), stats


class CloningAlone:
    """The workers' steps only set the pace, and show how well the policy plays."""

    def __init__(self, cloning: Cloning, updates_per_step: float) -> None:
        self.cloning, self.updates_per_step, self.owed = cloning, updates_per_step, 0.0
        for group, demos in cloning.demos.items():  # the only data that it will learn from
            cloning.model.policies[group].encoder.observe(demos.all.obs, demos.all.live)

    def update(self, delivery: Delivery, progress: float, gradient_step: GradientStepper) -> Stats:
        count, self.owed = divmod(self.owed + delivery.steps * self.updates_per_step, 1)
        for _ in range(int(count)):
            self.cloning.stats = gradient_step(self.loss, None)
        return self.cloning.stats

    def loss(self, samples: None, progress: Scalar) -> tuple[Tensor, Stats]:
        return self.cloning.loss()

    def whole_loss(self, rows: MultiAgentBatch, progress: float) -> Tensor:
        return self.cloning.loss()[0]

    def to_arrays(self) -> dict[str, Any]:
        return {"owed": self.owed}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        self.owed = arrays["owed"]
