"""Implicit Q-learning (Kostrikov et al. 2022). It scores only logged actions, so it never trusts
the value of one that the data do not show.
"""

from typing import Any

import torch
from torch import Tensor, nn

from learner import losses
from learner.algorithms.base import Context, Samples
from learner.algorithms.off_policy import ReplayUpdate
from learner.statistics import Stats
from policies.policy import Inputs

LARGEST_WEIGHT = 100.0


class ImplicitQLearning(ReplayUpdate):
    settings: Any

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

        cloning = losses.negative_log_likelihood(policy.log_prob(output, *action)[0])
        weight = (settings.advantage_weight * advantage.detach()).exp().clamp(max=LARGEST_WEIGHT)

        stats = {"q_loss": q_loss, "state_value_loss": value_loss, "bc_loss": cloning}
        stats |= {"q_mean": q[0], "td_error": q[0] - samples.target}
        return samples.mean(q_loss + value_loss + weight * cloning), stats
