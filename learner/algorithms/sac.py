"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and hybrid actions.

The discrete part follows Christodoulou 2019, and the hybrid Delalleau et al. 2019. Encoders and
memory are shared, and only the critics train them (Yarats et al. 2021).
"""

import math
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from learner import losses
from learner.algorithms.base import Context, Samples
from learner.algorithms.off_policy import OffPolicyConfig, ReplayUpdate
from learner.statistics import Stats
from policies.model import Model
from policies.networks.critics import TwinCritics
from policies.policy import Inputs, Output


class SACConfig(OffPolicyConfig, Protocol):
    tau: float
    entropy_weight: float
    entropy_share: float


class SAC(ReplayUpdate):
    settings: SACConfig

    def __init__(self, context: Context, settings: SACConfig) -> None:
        for group in context.model.critics:
            log_temperature = _critics(context.model, group).log_temperature
            log_temperature.data.fill_(math.log(settings.entropy_weight))
        super().__init__(context, settings, tau=settings.tau)

    def next_value(self, group: str, inputs: Inputs) -> dict[str, Tensor]:
        output = self.model.policies[group].forward(inputs)
        output = output._replace(
            features=self.target.critic_features(group, output.features, inputs.obs)
        )
        log_temperature = _critics(self.model, group).log_temperature
        noise = torch.randn_like(output.mean)
        value, entropy = _critics(self.target, group).soft_value(output, log_temperature, noise)
        bonus = entropy @ log_temperature.exp()
        return {"q": value - bonus, "bonus": bonus}

    def bootstrap(self, group: str, reward: Tensor, discount: Tensor, value: Any) -> Tensor:
        return reward + discount * (value["q"] + losses.centered_bonus(value["bonus"], discount))

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        """The three losses reach separate weights, so one step on their sum serves all."""
        policy, critics = self.model.policies[group], _critics(self.model, group)
        features, _ = policy.features(samples.inputs)
        critic_features = self.model.critic_features(group, features, samples.inputs.obs)

        q = critics.q(critic_features, samples.continuous, samples.discrete)
        q_loss = losses.soft_q_loss(q, samples.target)

        output = policy.heads(features.detach(), samples.inputs.mask)
        output = output._replace(features=critic_features.detach())
        noise = torch.randn_like(output.mean)
        value, entropy = critics.soft_value(output, critics.log_temperature, noise)

        wanted = self.target_entropy(output)
        temperature_loss = losses.temperature_loss(critics.log_temperature, entropy, wanted)

        stats = {"q_loss": q_loss, "q_mean": value, "td_error": q.detach()[0] - samples.target}
        stats["temperature"] = critics.log_temperature.detach()[0].exp()
        stats["entropy"] = entropy.detach().sum(1)
        if policy.continuous:
            stats["action_std"] = output.log_std.detach().exp().mean(1)
        return samples.mean(q_loss, weighted=True) + samples.mean(temperature_loss - value), stats

    def target_entropy(self, output: Output) -> Tensor:
        """`[N, parts]`: minus the continuous size, and a share of each branch's greatest entropy.

        That counts legal choices only. A fixed target could not be met under masks.
        """
        (count, continuous), branches = output.mean.shape, output.branches
        targets = [output.mean.new_full((count, int(continuous > 0)), -continuous)]
        if branches.count:
            legal = branches.sizes if output.legal is None else branches.sum(output.legal.float())
            targets.append((self.settings.entropy_share * legal.log()).expand(count, -1))
        return torch.cat(targets, dim=1)


def _critics(model: Model, group: str) -> TwinCritics:
    return cast(TwinCritics, model.critics[group])
