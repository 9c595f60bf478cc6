"""The cloning loss: the likelihood of the demonstrated actions. Any algorithm can add it."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from learner import losses
from learner.algorithms.base import Samples
from learner.demos import DemoSampler
from policies.model import Model
from policies.policy import Inputs

# A squashed policy reaches its bounds only at infinity.
INSIDE = 0.999


@dataclass(frozen=True)
class CloningConfig:
    """`weight` falls to nothing over `steps`, or with None stays."""

    minibatch: int
    sequence: int
    weight: float = 1.0
    steps: int | None = None


class Cloning:
    def __init__(
        self,
        model: Model,
        demos: Mapping[str, DemoSampler],
        config: CloningConfig,
        held_out: Mapping[str, DemoSampler],
    ) -> None:
        self.model, self.demos, self.config, self.held_out = model, demos, config, held_out

    def weight(self, steps: int) -> float:
        return self.config.weight * max(1 - steps / (self.config.steps or float("inf")), 0)

    def draw(self, held_out: bool = False) -> dict[str, Samples]:
        """A minibatch of demonstrations: single rows, or with memory sequences."""
        size, length, minibatch = self.config.minibatch, self.config.sequence, {}
        for group, demos in (self.held_out if held_out else self.demos).items():
            if memory_size := self.model.policies[group].memory_size:
                inputs, shown = demos.windows(max(size // length, 1), length, memory_size)
            else:
                shown = demos.rows(size)
                inputs = Inputs(shown.obs, shown.mask)
            minibatch[group] = Samples(inputs, shown.continuous, shown.discrete, shown.live)
        return minibatch

    def loss(self, group: str, samples: Samples) -> Tensor:
        """`[N]`. Q-values are read as the logits of a softmax. A deterministic policy has the
        squared error.
        """
        policy, continuous = self.model.policies[group], samples.continuous
        if policy.continuous and not policy.has_log_prob:
            greedy, _ = policy.greedy(policy.forward(samples.inputs))
            return (greedy - continuous).square().sum(1)
        if policy.squashed:
            continuous = continuous.clamp(-INSIDE, INSIDE)
        log_prob, _ = policy.log_prob(policy.forward(samples.inputs), continuous, samples.discrete)
        return losses.negative_log_likelihood(log_prob)
