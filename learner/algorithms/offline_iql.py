"""Implicit Q-learning (Kostrikov et al. 2022). It scores only logged actions, so it never trusts
the value of one that the data do not show.

The paper weighs each action by how often it was logged. Here a rare one counts as much as the usual
one, as far as enough steps show it.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from learner import losses
from learner.algorithms.base import Context, Samples
from learner.algorithms.offline import OfflineUpdate
from learner.cloning import log_likelihood
from learner.statistics import Stats
from policies.policy import Inputs

LARGEST_WEIGHT, LARGEST_BOOST = 100.0, 1000.0
# A Gaussian answers with the mean of what it clones, so only the best actions may have weight.
# Advantages count once more for each so many times `prior_steps` of similar steps, up to a limit.
PRIORS_TO_SHARPEN, SHARPEST = 30, 10.0


class ImplicitQLearning(OfflineUpdate):
    def __init__(self, context: Context, settings: Any) -> None:
        super().__init__(context, settings, tau=settings.tau)
        self.values = nn.ModuleDict(
            {group: critic.mlp(critic.size, 1) for group, critic in self.model.critics.items()}
        )
        self.critics: Any = self.model.critics
        self.target_critics: Any = self.target.critics

    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        return self.values[group].forward(self.model.features(group, inputs))[:, 0]

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        settings, policy = self.settings, self.model.policies[group]
        output = self.model.for_critic(group, samples.inputs)
        action = samples.continuous, samples.discrete

        q = self.critics[group].q(output.features, *action)
        q_loss = losses.soft_q_loss(q, samples.target)

        with torch.no_grad():
            features = self.target.features(group, samples.inputs)
            logged = self.target_critics[group].q(features, *action).amin(0)
        advantage = logged - self.values[group].forward(output.features.detach())[:, 0]
        value_loss = losses.expectile_loss(advantage, settings.expectile)

        boost, sharpness = self._for_coverage(group, samples)
        # Only upwards, so that a rare poor action does not lower the state's value.
        boosted = torch.where(advantage > 0, boost * value_loss, value_loss)
        exponent = sharpness * settings.advantage_weight * advantage.detach()
        weight = boost * exponent.exp().clamp(max=LARGEST_WEIGHT)
        cloning = -log_likelihood(policy, output, *action)

        stats = {"q_loss": q_loss, "state_value_loss": value_loss, "bc_loss": cloning}
        stats |= {"q_mean": q[0], "td_error": q[0] - samples.target}
        return samples.mean(q_loss + boosted + weight * cloning), stats

    def _for_coverage(self, group: str, samples: Samples) -> tuple[Tensor | float, Tensor | float]:
        """The factors on each sample's weight and on its advantage, `[N]`.

        The first makes up for an action's rarity, less an advantage of `prior_steps` by its count.
        """
        settings = self.settings
        if group not in self.coverage or not settings.advantage_weight:
            return 1.0, 1.0
        coverage, covered = self.coverage[group], self.covered(group, samples)
        # Rows that are not live have an action that was never taken.
        share = coverage.share_of(covered, samples.continuous, samples.discrete).clamp(min=1e-20)
        rarity = (coverage.branches.max(covered.share).prod(1) / share).log()
        caution = settings.advantage_weight * settings.prior_steps / (share * covered.similar)
        boost = (rarity - caution).clamp(0, math.log(LARGEST_BOOST)).exp()
        if not samples.continuous.shape[1]:
            return boost, 1.0
        priors = covered.similar / settings.prior_steps
        return boost, (priors / PRIORS_TO_SHARPEN).clamp(1, SHARPEST)
