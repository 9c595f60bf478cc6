"""The Q-learning family: DQN, Ape-X, R2D2, IQL, VDN and QMIX.

Each regresses Q(s, a) on a bootstrapped return. VDN and QMIX do so for the team, whose value is
the sum of its agents' values or a monotonic mix of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from learner.algorithms.base import Stats
from learner.algorithms.off_policy import (
    Targets,
    TDTarget,
    choices,
    evaluate_at,
    pick,
    weighted_mean,
)
from learner.inputs import Outcome, global_state, own_outcome, policy_inputs, team_outcome
from learner.returns import gae, n_step
from policies.model import Model
from policies.policy import Inputs
from rollout.batch import MultiAgentBatch, map_arrays

TEAM = "team"


@dataclass(frozen=True)
class QLearningConfig:
    gamma: float
    n_step: int
    lam: float | None
    double: bool
    huber: bool


class QLearning:
    def __init__(self, model: Model, config: QLearningConfig) -> None:
        self.model, self.config = model, config

    def targets(self, rows: MultiAgentBatch, length: int, target: Model) -> Targets:
        inputs = {group: policy_inputs(batch) for group, batch in rows.groups.items()}

        def best_q(group: str, seen: Inputs) -> Tensor:
            """Branches add up. Double Q-learning lets the online network choose."""
            policy, q = self.model.policies[group], target.q_values(group, seen)
            if not self.config.double:
                return policy.branches.max(q).sum(1)
            best = policy.branches.argmax(policy.forward(seen).scores)
            return policy.branches.chosen(q, best).sum(1)

        def own_value(group: str, at: Tensor) -> Tensor:
            return evaluate_at(partial(best_q, group), inputs[group], at)

        def team_value(at: Tensor) -> Tensor:
            values = []
            for group, batch in rows.groups.items():
                # Who is still there, or was when a truncation came.
                stays = batch.first[1:] | (batch.live & ~batch.terminated)
                each = at.expand(-1, -1, stays.shape[2])
                there = torch.cat([batch.live[:1], stays]).gather(0, each)
                values.append(torch.where(there, own_value(group, each), 0).flatten(0, 1))
            return _mix(target, values, map_arrays(lambda t: pick(t, at), state)).view(at.shape)

        td_targets = {}
        if self.model.model_config.team == "none":
            for group, batch in rows.groups.items():
                outcome = own_outcome(batch, self.config.gamma)
                td_targets[group] = self._td_target(outcome, length, partial(own_value, group))
        else:
            state = global_state(rows) if target.mixer else {}
            td_target = self._td_target(team_outcome(rows, self.config.gamma), length, team_value)
            td_targets[TEAM] = td_target._replace(
                state=map_arrays(lambda part: part[:length], state)
            )
        return Targets(
            {g: choices(b, inputs[g], length) for g, b in rows.groups.items()}, td_targets
        )

    def _td_target(
        self, outcome: Outcome, length: int, value_at: Callable[[Tensor], Tensor]
    ) -> TDTarget:
        reward, discount, live = outcome
        if self.config.lam is None:
            total, onward, end = n_step(reward, discount, live, self.config.n_step, length)
            return TDTarget(total + onward * value_at(end), live[:length])
        every_row = torch.arange(len(live) + 1, device=live.device).view(-1, 1, 1)
        value = value_at(every_row.expand(-1, *live.shape[1:]))
        returns = value[:-1] + gae(reward, discount, value, live, self.config.lam)
        return TDTarget(returns[:length], live[:length])

    def loss(self, targets: Targets) -> tuple[Tensor, dict[str, Tensor], Stats]:
        q = {}
        for group, own in targets.choices.items():
            scores = self.model.q_values(group, own.inputs)
            q[group] = self.model.policies[group].branches.chosen(scores, own.discrete).sum(1)
        if team := targets.td_targets.get(TEAM):
            values = [
                torch.where(own.live, q[group], 0).view(len(team.live), -1)
                for group, own in targets.choices.items()
            ]
            q = {TEAM: _mix(self.model, values, team.state or {})}

        distance = functional.huber_loss if self.config.huber else functional.mse_loss
        losses, errors = [], {}
        for name, td_target in targets.td_targets.items():
            each = distance(q[name], td_target.target, reduction="none")
            losses.append(weighted_mean(td_target, each))
            errors[name] = q[name].detach() - td_target.target
            stats = {"q_loss": (each, td_target.live), "q_mean": (q[name], td_target.live)}
        return sum(losses[1:], losses[0]), errors, stats


def _mix(model: Model, values: list[Tensor], state: dict[str, Tensor]) -> Tensor:
    """Each group's values `[N, A]` to the team's, `[N]`."""
    agents = torch.cat(values, dim=1)
    return (
        model.mixer.forward(agents, model.state_features(state)) if model.mixer else agents.sum(1)
    )
