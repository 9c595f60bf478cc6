"""Q-learning: DQN, Ape-X, R2D2, IQL, VDN and QMIX.

Each regresses Q(s, a) on a bootstrapped return. VDN and QMIX do so for the team, whose value is
the sum of its agents' values or a monotonic mix of them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from learner import losses
from learner.algorithms.base import TEAM, Context, Minibatch, TeamSamples
from learner.algorithms.off_policy import (
    OffPolicyConfig,
    ReplayUpdate,
    evaluate_at,
    pick,
)
from learner.inputs import Outcome, global_state, policy_inputs, team_outcome, who_is_there
from learner.returns import gae
from learner.statistics import Stats
from policies.model import Model
from policies.policy import Inputs
from rollout.batch import MultiAgentBatch, map_arrays


class QLearningConfig(OffPolicyConfig, Protocol):
    lam: float | None
    double: bool
    huber: bool
    target_every: int


class QLearning(ReplayUpdate):
    settings: QLearningConfig

    def __init__(self, context: Context, settings: QLearningConfig) -> None:
        super().__init__(context, settings, target_every=settings.target_every)

    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        """Double Q-learning lets the online network choose (van Hasselt et al. 2016)."""
        policy, q = self.model.policies[group], self.target.q_values(group, inputs)
        if not self.settings.double:
            return policy.branches.max(q).sum(1)
        best = policy.branches.argmax(policy.forward(inputs).scores)
        return policy.branches.chosen(q, best).sum(1)

    def td_target(
        self, group: str, outcome: Outcome, length: int, value_at: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if self.settings.lam is None:
            return super().td_target(group, outcome, length, value_at)
        reward, discount, live = outcome
        every_row = torch.arange(len(live) + 1, device=live.device).view(-1, 1, 1)
        value = value_at(every_row.expand(-1, *live.shape[1:]))
        return (value[:-1] + gae(reward, discount, value, live, self.settings.lam))[:length]

    def loss(self, group: str, samples: Any) -> tuple[Tensor, Stats]:
        q = self.q_value(group, samples)
        each = losses.td_loss(q, samples.target, self.settings.huber)
        stats = {"q_loss": each, "q_mean": q, "td_error": q.detach() - samples.target}
        return each.where(samples.live, 0).dot(samples.weight), stats

    def q_value(self, group: str, samples: Any) -> Tensor:
        """Of the actions taken, `[N]`."""
        q = self.model.q_values(group, samples.inputs)
        return self.model.policies[group].branches.chosen(q, samples.discrete).sum(1)


class TeamQLearning(QLearning):
    """VDN (Sunehag et al. 2018), or with a mixer QMIX (Rashid et al. 2018)."""

    def targets(self, rows: MultiAgentBatch, length: int) -> Minibatch:
        inputs = {group: policy_inputs(batch) for group, batch in rows.groups.items()}
        state = global_state(rows) if self.model.mixer else {}

        def value_at(at: Tensor) -> Tensor:
            values = []
            for group, batch in rows.groups.items():
                each = at.expand(-1, -1, batch.live.shape[2])
                there = who_is_there(batch).gather(0, each)
                onward = self._with_actions_under_way(group, inputs[group], batch.discrete)
                value = evaluate_at(partial(self.next_value, group), onward, each)
                values.append(torch.where(there, value, 0).flatten(0, 1))
            return _mix(self.target, values, map_arrays(partial(pick, rows=at), state)).view(
                at.shape
            )

        outcome = team_outcome(rows, self.settings.gamma)
        target = self.td_target(TEAM, outcome, length, value_at)
        groups = {g: self.samples_of(batch, inputs[g], length) for g, batch in rows.groups.items()}
        first_state = map_arrays(lambda part: part[:length], state)
        return {TEAM: TeamSamples(first_state, outcome.live[:length], target, groups)}

    def _with_actions_under_way(self, group: str, inputs: Inputs, discrete: Tensor) -> Inputs:
        """An agent that waits cannot choose, so its mask allows only the action that goes on."""
        if inputs.waits is None:
            return inputs
        before = self.model.policies[group].branches.one_hot(torch.cat([discrete[:1], discrete]))
        legal = True if inputs.mask is None else inputs.mask
        return inputs._replace(mask=torch.where(inputs.waits.unsqueeze(3), before, legal))

    def q_value(self, group: str, samples: Any) -> Tensor:
        """An agent that waits still counts, with the value of its last action."""
        values = []
        for name, own in samples.groups.items():
            counts = own.live if own.inputs.waits is None else own.live | own.inputs.waits
            q = torch.where(counts, super().q_value(name, own), 0)
            values.append(q.view(len(samples.live), -1))
        return _mix(self.model, values, samples.state)


def _mix(model: Model, values: list[Tensor], state: dict[str, Tensor]) -> Tensor:
    """Each group's values `[N, A]` to the team's, `[N]`."""
    agents = torch.cat(values, dim=1)
    return (
        model.mixer.forward(agents, model.state_features(state)) if model.mixer else agents.sum(1)
    )
