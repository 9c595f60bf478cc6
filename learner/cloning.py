"""The cloning loss: the likelihood of the demonstrated actions. Any algorithm can add it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from learner.algorithms.base import Samples
from learner.replay.dataset import Dataset
from policies.model import Model
from policies.policy import Inputs, Output, Policy

# A squashed policy reaches its bounds only at infinity.
INSIDE = 0.999
# The weight of a part of an action that was shown beside other choices than the policy's.
OTHER_CHOICES = 0.01


def log_likelihood(policy: Policy, output: Output, continuous: Tensor, discrete: Tensor) -> Tensor:
    """Of the shown actions, `[N]`.

    A policy chooses the parts of an action apart, and the likeliest of each may never have been
    shown together. So a part learns from the samples in which the branches before it are as the
    policy would choose them. The continuous part comes last.
    """
    log_prob, _ = policy.log_prob(output, continuous, discrete)
    if not policy.choices or log_prob.shape[1] == 1:
        return log_prob.sum(1)
    differs = (policy.branches.argmax(output.scores.detach()) != discrete).cumsum(1) > 0
    # `log_prob` has the continuous parts first.
    amounts, first = differs[:, -1:].expand(-1, policy.continuous), torch.zeros_like(differs[:, :1])
    is_other = torch.cat([amounts, first, differs[:, :-1]], dim=1)
    return torch.where(is_other, OTHER_CHOICES * log_prob, log_prob).sum(1)


@dataclass(frozen=True)
class CloningConfig:
    """`weight` falls to nothing over `steps`, or with None stays."""

    minibatch: int
    weight: float = 1.0
    steps: int | None = None


class Cloning:
    def __init__(
        self, model: Model, data: Dataset, config: CloningConfig, held_out: Dataset | None
    ) -> None:
        self.model, self.data, self.config, self.held_out = model, data, config, held_out

    def weight(self, steps: int) -> float:
        return self.config.weight * max(1 - steps / (self.config.steps or float("inf")), 0)

    def release_held_out(self) -> None:
        """From now on, those episodes are learned from too."""
        if self.held_out:
            self.data.extend(self.held_out)
            self.held_out = None

    def draw(self, data: Dataset | None = None) -> dict[str, Samples]:
        """Single steps, or with memory sequences, of `data` or else of the demonstrations."""
        data, size, minibatch = data or self.data, self.config.minibatch, {}
        for group in data.demos:
            if memory_size := self.model.policies[group].memory_size:
                inputs, shown = data.sequences(group, max(size // data.window, 1), memory_size)
            else:
                shown = data.steps(group, size)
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
        return -log_likelihood(policy, policy.forward(samples.inputs), continuous, samples.discrete)
