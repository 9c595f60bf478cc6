"""MA-POCA (Cohen et al. 2022): PPO for a team whose members come and go.

The team's value and each agent's baseline both learn the team's lambda-return, and an agent's
advantage is that return less its baseline. The return goes on after an agent's death, so its last
actions are credited with what the survivors earn.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from learner import losses
from learner.algorithms.base import TEAM, Samples, TeamSamples
from learner.algorithms.on_policy import Estimate
from learner.algorithms.ppo import PPO
from learner.horizon.shaping import Potential
from learner.inputs import in_chunks, in_play, mean_where, policy_inputs, who_is_there
from learner.statistics import Stats
from policies.networks.team_attention import TeamAttention
from policies.policy import Inputs
from rollout.batch import MultiAgentBatch, map_arrays

# Of the baselines' loss, beside the value's.
BASELINE_WEIGHT = 0.5


class POCA(PPO):
    """Its team's samples have the agents' own in `groups`, whose `value` is the baseline."""

    @property
    def attention(self) -> TeamAttention:
        assert isinstance(self.model.team, TeamAttention)
        return self.model.team

    def team_targets(
        self, rows: MultiAgentBatch, potentials: Sequence[Potential], adapt: bool
    ) -> tuple[TeamSamples, dict[str, Estimate]]:
        inputs = {group: policy_inputs(batch) for group, batch in rows.groups.items()}
        there = members(rows).unsqueeze(2)
        (predicted,) = in_chunks(self._value, there, inputs)
        team = self.team_estimate(rows, predicted, potentials, adapt)

        # The baselines come second, because the critic has just taken on the returns' scale.
        length, there, critic = len(rows.live), there[:-1], self.attention.critic
        agents = {
            group: Samples(inputs[group], batch.continuous, batch.discrete, batch.live)
            for group, batch in rows.groups.items()
        }
        agents = map_arrays(lambda tensor: tensor[:length], agents)
        (baseline,) = in_chunks(self._baselines, there, agents)
        baseline = baseline.view(*rows.live.shape, there.shape[3], -1)
        baseline = self.once_paid(critic, baseline, team.target)
        live = torch.cat([own.live for own in agents.values()], dim=2)
        advantages = self.weighted(critic, (team.target - baseline) / critic.returns.scale, live)
        joint = Estimate(*advantages, team.target.expand_as(baseline), baseline)

        estimates, start = {}, 0
        for group, own in agents.items():
            count = own.live.shape[2]
            estimates[group] = map_arrays(partial(_agents, start, count), joint)
            agents[group], start = own._replace(value=estimates[group].value), start + count
        counts = rows.live.unsqueeze(2)
        samples = TeamSamples({"there": there}, counts, team.target, agents, value=team.value)
        return samples, estimates

    def loss(self, group: str, samples: Any) -> tuple[Tensor, Stats]:
        if group != TEAM:
            return super().loss(group, samples)
        there, agents = samples.state["there"], samples.groups.values()
        tokens, acting = self._tokens(samples.groups, len(there))
        error, stats = self.value_loss(TEAM, self.attention.value_features(tokens, there), samples)

        features = self.attention.baseline_features(tokens, acting, there)
        baseline = self.attention.critic.forward(features).unflatten(0, there.shape)
        chose = torch.cat([own.live.view(len(there), -1) for own in agents], dim=1)
        before = torch.cat([own.value.unflatten(0, (len(there), -1)) for own in agents], dim=1)
        each = losses.baseline_loss(
            baseline, samples.target, before, chose, self.settings.value_clip
        )
        stats["baseline_loss"] = each[:, 0].detach()
        total = error + BASELINE_WEIGHT * (each @ self.streams.active)
        return self.settings.value_weight * mean_where(samples.live, total), stats

    def _tokens(self, agents: Mapping[str, Samples], rows: int) -> tuple[Tensor, Tensor]:
        """Every agent's token without its action, and with it."""
        model, attention, acting = self.model, self.attention, []
        features = {group: model.whole_features(group, own.inputs) for group, own in agents.items()}
        for group, own in agents.items():
            policy = model.policies[group]
            action = policy.executed(own.continuous), policy.without_pick(own.discrete)
            acting.append(attention.embeddings[group].with_action(features[group], *action))
        return attention.tokens(features, rows), attention.side_by_side(acting, rows)

    def _value(self, there: Tensor, inputs: Mapping[str, Inputs]) -> list[Tensor]:
        return [self.attention.critic.forward(self.model.team_features(inputs, there))]

    def _baselines(self, there: Tensor, agents: Mapping[str, Samples]) -> list[Tensor]:
        """`[N, A * streams]`"""
        features = self.attention.baseline_features(*self._tokens(agents, len(there)), there)
        return [self.attention.critic.forward(features).view(len(there), -1)]


def members(rows: MultiAgentBatch) -> Tensor:
    """Who the critic reads, `[T + 1, B, A]`, with all groups side by side.

    An agent that is truncated while the others play on has left the team.
    """
    batches = rows.groups.values()
    there = torch.cat(list(map(who_is_there, batches)), dim=2)
    there[:-1] &= torch.cat(list(map(in_play, batches)), dim=2) | ~rows.live.unsqueeze(2)
    return there


def _agents(start: int, count: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(2, start, count)
