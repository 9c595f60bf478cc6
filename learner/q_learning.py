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

from learner.algorithm import Stats
from learner.inputs import Outcome, global_state, own_outcome, policy_inputs, team_outcome
from learner.off_policy import Goal, Targets, choices, evaluate_at, pick, weighted_mean
from learner.returns import gae, n_step
from policies.model import Model
from policies.policy import Inputs
from rollout.batch import Rows, map_arrays

TEAM = "team"


@dataclass(frozen=True)
class Config:
    gamma: float
    n_step: int
    lam: float | None
    double: bool
    huber: bool


class QLearning:
    def __init__(self, model: Model, config: Config) -> None:
        self.model, self.config = model, config

    def targets(self, rows: Rows, length: int, target: Model) -> Targets:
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

        goals = {}
        if self.model.design.team == "none":
            for group, batch in rows.groups.items():
                outcome = own_outcome(batch, self.config.gamma)
                goals[group] = self._goal(outcome, length, partial(own_value, group))
        else:
            state = global_state(rows) if target.mixer else {}
            goal = self._goal(team_outcome(rows, self.config.gamma), length, team_value)
            goals[TEAM] = goal._replace(state=map_arrays(lambda part: part[:length], state))
        return Targets({g: choices(b, inputs[g], length) for g, b in rows.groups.items()}, goals)

    def _goal(self, outcome: Outcome, length: int, value_at: Callable[[Tensor], Tensor]) -> Goal:
        reward, discount, live = outcome
        if self.config.lam is None:
            total, onward, end = n_step(reward, discount, live, self.config.n_step, length)
            return Goal(total + onward * value_at(end), live[:length])
        every_row = torch.arange(len(live) + 1, device=live.device).view(-1, 1, 1)
        value = value_at(every_row.expand(-1, *live.shape[1:]))
        returns = value[:-1] + gae(reward, discount, value, live, self.config.lam)
        return Goal(returns[:length], live[:length])

    def loss(self, targets: Targets) -> tuple[Tensor, dict[str, Tensor], Stats]:
        q = {}
        for group, own in targets.choices.items():
            scores = self.model.q_values(group, own.inputs)
            q[group] = self.model.policies[group].branches.chosen(scores, own.discrete).sum(1)
        if team := targets.goals.get(TEAM):
            values = [
                torch.where(own.live, q[group], 0).view(len(team.live), -1)
                for group, own in targets.choices.items()
            ]
            q = {TEAM: _mix(self.model, values, team.state or {})}

        distance = functional.huber_loss if self.config.huber else functional.mse_loss
        losses, errors = [], {}
        for name, goal in targets.goals.items():
            each = distance(q[name], goal.target, reduction="none")
            losses.append(weighted_mean(goal, each))
            errors[name] = q[name].detach() - goal.target
            stats = {"q_loss": (each, goal.live), "q_mean": (q[name], goal.live)}
        return sum(losses[1:], losses[0]), errors, stats


def _mix(model: Model, values: list[Tensor], state: dict[str, Tensor]) -> Tensor:
    """Each group's values `[N, A]` to the team's, `[N]`."""
    agents = torch.cat(values, dim=1)
    return (
        model.mixer.forward(agents, model.state_features(state)) if model.mixer else agents.sum(1)
    )
