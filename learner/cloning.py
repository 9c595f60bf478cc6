"""The cloning loss: the likelihood of the demonstrated actions. Any algorithm can add it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from learner.algorithms.base import Samples
from learner.replay.dataset import Dataset
from policies.branches import ILLEGAL
from policies.model import Model
from policies.policy import Inputs, Output, Policy

# A squashed policy reaches its bounds only at infinity.
INSIDE = 0.999
# The weight of a part of an action that was shown beside other choices than the policy's.
OTHER_CHOICES = 0.01
MOST_STEPS_ALONE, LR_ALONE = 2000, 3e-3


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
    """`weight` falls to nothing over `steps`, or with None stays.

    The policy learns to act with `noise`: a deviation of its continuous actions, and a share of
    random choices. Without, it would soon be as sure as a script is, and never explore.
    """

    minibatch: int
    weight: float = 1.0
    steps: int | None = None
    noise: float = 0.0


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
        output, noise = policy.forward(samples.inputs), self.config.noise
        if noise:
            continuous = continuous + noise * torch.randn_like(continuous)
        if policy.squashed:
            continuous = continuous.clamp(-INSIDE, INSIDE)
        loss = -log_likelihood(policy, output, continuous, samples.discrete)
        if noise and policy.choices:
            loss = loss + noise * _surprise_at_any_choice(output)
        return loss

    def learn_alone(self) -> None:
        """Fits the policies and their normalisers, before anything else is learned."""
        policies, rows = self.model.policy, 0
        for group, demos in self.data.tensors.items():
            self.model.policies[group].encoder.observe(demos.obs, demos.live)
            rows = max(rows, len(demos.live))
        count, adam = min(rows, MOST_STEPS_ALONE), torch.optim.Adam(policies.parameters())
        for step in range(count):
            adam.param_groups[0]["lr"] = LR_ALONE * (1 - step / count)
            losses = [shown.mean(self.loss(group, shown)) for group, shown in self.draw().items()]
            torch.autograd.backward(losses)
            torch.nn.utils.clip_grad_norm_(policies.parameters(), 1.0)
            adam.step()
            adam.zero_grad()


def _surprise_at_any_choice(output: Output) -> Tensor:
    """`[N]`: the loss of a uniform legal choice in each branch."""
    branches, legal = output.branches, (output.scores != ILLEGAL).float()
    log_probs = torch.where(legal > 0, branches.log_softmax(output.scores), 0)
    return -(branches.sum(log_probs) / branches.sum(legal).clamp(min=1)).sum(1)
