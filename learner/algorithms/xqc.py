"""XQC (Palenicek et al. 2025): SAC whose critics are categorical, have batch norm, and keep each
unit's weights at length 1.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from learner import losses
from learner.algorithms.base import Context, Minibatch, Samples
from learner.algorithms.off_policy import ReplayUpdate
from learner.optimizer import ParameterGroup
from learner.statistics import Stats
from policies.distributions import squash
from policies.policy import Inputs

EPSILON = 1e-5


class XQC(ReplayUpdate):
    settings: Any

    def __init__(self, context: Context, settings: Any) -> None:
        super().__init__(context, settings, tau=settings.tau)
        start = math.log(settings.entropy_weight)
        self.log_temperature = nn.ParameterDict(
            {group: torch.full((1,), start) for group in self.model.policies}
        )
        self.critics: Any = self.model.critics

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """The encoders and the memory learn with the critics."""
        heads = [policy.head for policy in self.model.policies.values()]
        return {"actor": ParameterGroup([*heads, self.log_temperature])}

    def next_value(self, group: str, inputs: Inputs) -> dict[str, Tensor]:
        """Batch norm needs both ends of the steps together, so `loss` values this next action."""
        output = self.model.for_critic(group, inputs)
        action, log_prob = squash(output.mean, output.log_std, torch.randn_like(output.mean))
        bonus = -self.log_temperature[group].exp() * log_prob.sum(1)
        return {"features": output.features, "action": action, "bonus": bonus}

    def bootstrap(self, group: str, reward: Tensor, discount: Tensor, value: Any) -> Any:
        bonus = losses.centered_bonus(value["bonus"], discount)
        return value | {"bonus": bonus, "reward": reward, "discount": discount}

    def learn(self, minibatch: Minibatch) -> dict[str, Stats]:
        stats = self.step(self.loss, minibatch, groups=["main"])
        for critic in self.critics.values():
            critic.normalize_weights()
        if self.updates % self.settings.actor_every == 0:
            self.step(self.actor_loss, minibatch, groups=["actor"])
        return stats

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        critic, after, count = self.critics[group], samples.target, len(samples.live)
        features = self.model.features(group, samples.inputs)
        features = torch.cat([features, _moving_with(features, samples.live, after["features"])])
        actions, live = torch.cat([samples.continuous, after["action"]]), samples.live.repeat(2)

        with torch.no_grad():
            logits = self.target.critics[group].forward(features, actions, live=live)
            first, second = logits[:, count:].softmax(2)
            is_lesser = (first - second) @ critic.bins.support <= 0
            soft = critic.bins.support + after["bonus"][:, None]
            values = after["reward"][:, None] + after["discount"][:, None] * soft
            target = critic.bins.project(values, first.where(is_lesser[:, None], second))

        logits = critic.forward(features, actions, live=live)[:, :count]
        cross_entropy = losses.cross_entropy(logits, target).sum(0)
        q = critic.bins.mean(logits[0].detach())
        error = q - target @ critic.bins.support
        stats = {"q_loss": error.square(), "q_mean": q, "td_error": error}
        return samples.mean(cross_entropy, weighted=True), stats

    def actor_loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        output, critic = self.model.for_critic(group, samples.inputs), self.critics[group]
        action, log_prob = squash(output.mean, output.log_std, torch.randn_like(output.mean))
        q = critic.bins.mean(critic.forward(output.features.detach(), action, frozen=True)).amin(0)
        entropy, log_temperature = -log_prob.sum(1), self.log_temperature[group]
        temperature = log_temperature.detach().exp()[0]
        wanted = entropy.new_full((1,), -action.shape[1] / 2)
        tuning = losses.temperature_loss(log_temperature, entropy[:, None], wanted)
        stats = {"entropy": entropy, "temperature": temperature}
        stats["action_std"] = output.log_std.detach().exp().mean(1)
        return samples.mean(tuning - q - temperature * entropy), stats


def _moving_with(features: Tensor, live: Tensor, following: Tensor) -> Tensor:
    """`following`, with the gradient that a shift or a scaling of all `features` would give it.

    Batch norm sees both. Without this, an encoder would chase a gap between them that every step
    closes again, and its features would drift away from the running statistics.
    """
    if not features.requires_grad:
        return following
    counts, count = live.unsqueeze(1), live.sum().clamp(min=1)
    mean = features.where(counts, 0).sum(0) / count
    deviation = ((features - mean).where(counts, 0).square().sum(0) / count + EPSILON).sqrt()
    return mean + (following.where(counts, 0) - mean.detach()) * (deviation / deviation.detach())
