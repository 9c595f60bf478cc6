"""PPO (Schulman et al. 2017), and the algorithms that share its update.

MAPPO has one critic for the team. APPO and IMPALA have V-trace advantages. IMPALA, A2C and A3C
take one step on the plain policy gradient, without the clip.
"""

from typing import Any, Protocol

from torch import Tensor

from learner import losses
from learner.algorithms.base import TEAM, Context, Samples
from learner.algorithms.on_policy import OnPolicyConfig, OnPolicyUpdate
from learner.inputs import mean_where
from learner.schedules import linear
from learner.statistics import Stats
from policies.policy import Output


class PPOConfig(OnPolicyConfig, Protocol):
    clip: float | None
    clip_final: float
    clip_each_part: bool
    entropy_weight: float
    entropy_final: float


class PPO(OnPolicyUpdate):
    settings: PPOConfig

    def __init__(self, context: Context, settings: PPOConfig, vtrace: bool = False) -> None:
        super().__init__(context, settings, vtrace)

    def loss(self, group: str, samples: Any) -> tuple[Tensor, Stats]:
        settings = self.settings
        if group == TEAM:
            error, stats = self.value_loss(group, self.model.state_features(samples.state), samples)
            return settings.value_weight * mean_where(samples.live, error), stats

        policy = self.model.policies[group]
        output = policy.forward(samples.inputs)
        log_prob, entropy = policy.log_prob(output, samples.continuous, samples.discrete)
        policy_loss, stats = self.policy_loss(log_prob, samples)
        entropy = entropy.sum(1)
        entropy_weight = linear(settings.entropy_weight, settings.entropy_final, self.progress)
        total = policy_loss - entropy_weight * entropy
        stats["entropy"] = entropy
        if (penalty := self.penalty(group, output, samples)) is not None:
            total, stats = total + penalty[0], stats | penalty[1]
        if policy.continuous:
            stats["action_std"] = output.log_std.detach().exp().mean(1)

        if group in self.model.critics:
            features = self.model.critic_features(group, output.features, samples.inputs.obs)
            error, value_stats = self.value_loss(group, features, samples)
            total = total.add(error, alpha=settings.value_weight)
            stats |= value_stats
        return samples.mean(total), stats

    def penalty(
        self, group: str, output: Output, samples: Samples
    ) -> tuple[Tensor, dict[str, Tensor]] | None:
        """A further term of the policy's loss, `[N]`, with its statistics."""
        return None

    def policy_loss(self, log_prob: Tensor, samples: Samples) -> tuple[Tensor, dict[str, Tensor]]:
        """From `log_prob [N, parts]`. The ratio is to the policy at the start of the round."""
        settings, advantage = self.settings, samples.advantage.unsqueeze(1)
        log_ratio = log_prob - samples.log_prob
        if not settings.clip_each_part and log_ratio.shape[1] > 1:
            log_ratio = log_ratio.sum(1, keepdim=True)
        stats = {"approx_kl": losses.approximate_kl(log_ratio.detach()).sum(1)}

        if settings.clip is None:
            loss = losses.policy_gradient(log_prob, advantage).sum(1)
            stats["clip_fraction"] = loss.new_zeros(())
        else:
            clip = linear(settings.clip, settings.clip_final, self.progress)
            loss = losses.clipped_surrogate(log_ratio, advantage, clip).sum(1)
            stats["clip_fraction"] = (log_ratio.detach().expm1().abs() > clip).any(1)
        return loss, stats | {"policy_gain": -loss.detach()}
