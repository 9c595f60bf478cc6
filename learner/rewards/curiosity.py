"""Curiosity (ICM, Pathak et al. 2017).

The reward is a forward model's error. It predicts features that an inverse model has learned, so
what the agent cannot influence holds no interest.
"""

import torch
from torch import Tensor

from learner.rewards.signal import RewardSignal, Transitions, action_size, action_vector
from policies.branches import Branches
from policies.networks.mlp import MLP
from policies.spec import Spec

FEATURES = 32


class Curiosity(RewardSignal):
    novelty = True

    def __init__(self, spec: Spec, hidden: tuple[int, ...]) -> None:
        super().__init__(spec)
        self.read, self.branches = self.encoder(), Branches(spec.branches)
        actions = action_size(spec)
        self.embed = MLP(self.read.size, hidden, FEATURES, "tanh", gain=1.0)
        self.inverse = MLP(2 * FEATURES, hidden, actions, "relu", gain=0.1)
        self.onward = MLP(FEATURES + actions, hidden, FEATURES, "relu", gain=0.1)

    def reward(self, steps: Transitions) -> Tensor:
        return self._surprise(steps, *self._features(steps))

    def losses(self, steps: Transitions) -> dict[str, Tensor]:
        now, then = self._features(steps)
        guess = self.inverse.forward(torch.cat([now, then - now], dim=1))
        continuous, logits = guess.split([self.spec.continuous, sum(self.spec.branches)], dim=1)
        inverse = (continuous - steps.continuous).square().sum(1)
        if self.spec.branches:
            log_probs = self.branches.log_softmax(logits)
            inverse = inverse - self.branches.chosen(log_probs, steps.discrete).sum(1)
        return {"inverse": inverse, "forward": self._surprise(steps, now.detach(), then.detach())}

    def _features(self, steps: Transitions) -> tuple[Tensor, ...]:
        both = {name: torch.cat([part, steps.next_obs[name]]) for name, part in steps.obs.items()}
        return self.embed.forward(self.read.forward(both)).chunk(2)

    def _surprise(self, steps: Transitions, now: Tensor, then: Tensor) -> Tensor:
        action = action_vector(self.spec, steps.continuous, steps.discrete)
        return (self.onward.forward(torch.cat([now, action], dim=1)) - then).square().mean(1)
