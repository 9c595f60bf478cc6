"""TD3 (Fujimoto et al. 2018): twin critics, smoothed targets, and an actor that waits."""

from typing import Any

import torch
from torch import Tensor

from learner import losses
from learner.algorithms.base import Context, Minibatch, Samples
from learner.algorithms.off_policy import ReplayUpdate
from learner.optimizer import ParameterGroup
from learner.statistics import Stats
from policies.policy import Inputs

# Beyond this, a tanh passes so little gradient that an action would stay at its bound for good.
SATURATED = 3.0


class TD3(ReplayUpdate):
    settings: Any

    def __init__(self, context: Context, settings: Any) -> None:
        super().__init__(context, settings, tau=settings.tau)

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """The encoders and the memory learn with the critics."""
        return {"actor": ParameterGroup([policy.head for policy in self.model.policies.values()])}

    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        output, most = self.target.for_critic(group, inputs), self.settings.target_noise_clip
        noise = (torch.randn_like(output.mean) * self.settings.target_noise).clamp(-most, most)
        action = (output.mean.tanh() + noise).clamp(-1, 1)
        return self.target.critics[group].forward(output.features, action).amin((0, 2))

    def learn(self, minibatch: Minibatch) -> dict[str, Stats]:
        stats = self.step(self.loss, minibatch, groups=["main"])
        if self.updates % self.settings.actor_every == 0:
            self.step(self.actor_loss, minibatch, groups=["actor"])
        return stats

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        features = self.model.features(group, samples.inputs)
        q = self.model.critics[group].forward(features, samples.continuous)[..., 0]
        q_loss = losses.soft_q_loss(q, samples.target)
        stats = {"q_loss": q_loss, "q_mean": q[0], "td_error": q[0] - samples.target}
        return samples.mean(q_loss, weighted=True), stats

    def actor_loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        output, critic = self.model.for_critic(group, samples.inputs), self.model.critics[group]
        chosen = torch.cat([output.features.detach(), output.mean.tanh()], dim=1)
        value = critic.get_submodule("first").forward(chosen, frozen=True)[:, 0]
        saturation = (output.mean.abs() - SATURATED).relu().square().sum(1)
        return samples.mean(saturation - value), {}
