"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and hybrid actions.

The discrete part follows Christodoulou 2019, and the hybrid Delalleau et al. 2019. Encoders and
memory are shared, and only the critics train them (Yarats et al. 2021).
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from learner.algorithms.base import Stats
from learner.algorithms.off_policy import Targets, TDTarget, choices, evaluate_at, weighted_mean
from learner.inputs import mean_where, own_outcome, policy_inputs
from learner.returns import n_step
from policies.model import Model
from policies.policy import Inputs, Output, Policy
from rollout.batch import MultiAgentBatch


@dataclass(frozen=True)
class SACConfig:
    gamma: float
    n_step: int
    entropy_weight: float
    entropy_share: float


class SoftActorCritic:
    def __init__(self, model: Model, config: SACConfig) -> None:
        self.model, self.config = model, config
        for twin_critics in model.twin_critics.values():
            twin_critics.log_temperature.data.fill_(math.log(config.entropy_weight))

    def targets(self, rows: MultiAgentBatch, length: int, target: Model) -> Targets:
        def soft_value(group: str, seen: Inputs) -> Tensor:
            output = self.model.policies[group].forward(seen)
            output = output._replace(features=target.critic_features(output.features, seen.obs))
            log_temperature = self.model.twin_critics[group].log_temperature
            noise = torch.randn_like(output.mean)
            return target.twin_critics[group].soft_value(output, log_temperature, noise)[0]

        targets = Targets({}, {})
        for group, batch in rows.groups.items():
            inputs = policy_inputs(batch)
            outcome = own_outcome(batch, self.config.gamma)
            total, onward, end = n_step(*outcome, self.config.n_step, length)
            value = evaluate_at(partial(soft_value, group), inputs, end)
            targets.choices[group] = choices(batch, inputs, length)
            targets.td_targets[group] = TDTarget(total + onward * value, batch.live[:length])
        return targets

    def loss(self, targets: Targets) -> tuple[Tensor, dict[str, Tensor], Stats]:
        """The three losses reach separate weights, so one step on their sum serves all."""
        losses, errors = [], {}
        for group, own in targets.choices.items():
            policy, twin_critics, td_target = (
                self.model.policies[group],
                self.model.twin_critics[group],
                targets.td_targets[group],
            )
            features, _ = policy.features(own.inputs)

            critic_features = self.model.critic_features(features, own.inputs.obs)
            q = twin_critics.forward(critic_features, own.continuous)
            if policy.choices:
                q = q.gather(2, (own.discrete + policy.branches.starts).expand(2, -1, -1))
            error = q.sum(2) - td_target.target
            critic_loss = 0.5 * error.square().sum(0)

            output = policy.heads(features.detach(), own.inputs.mask)
            output = output._replace(features=critic_features.detach())
            noise = torch.randn_like(output.mean)
            value, entropy = twin_critics.soft_value(output, twin_critics.log_temperature, noise)

            surplus = entropy.detach() - self.target_entropy(policy, output)
            temperature_loss = surplus @ twin_critics.log_temperature

            losses.append(weighted_mean(td_target, critic_loss))
            losses.append(mean_where(own.live, temperature_loss - value))
            errors[group] = error.detach()[0]
            temperature = twin_critics.log_temperature.detach()[0].exp()
            found = {"q_loss": critic_loss, "q_mean": value, "temperature": temperature}
            stats = {name: (x, own.live) for name, x in found.items()}
            stats["entropy"] = entropy.detach().sum(1), own.live
        return sum(losses[1:], losses[0]), errors, stats

    def target_entropy(self, policy: Policy, output: Output) -> Tensor:
        """`[N, parts]`: minus the continuous size, and a share of each branch's greatest entropy.

        That counts legal choices only. A fixed target could not be met under masks.
        """
        count, branches = len(output.mean), policy.branches
        targets = [output.mean.new_full((count, int(policy.continuous > 0)), -policy.continuous)]
        if branches.count:
            legal = branches.sizes if output.legal is None else branches.sum(output.legal.float())
            targets.append((self.config.entropy_share * legal.log()).expand(count, -1))
        return torch.cat(targets, dim=1)
