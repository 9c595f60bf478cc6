"""What Q-learning on fresh rollouts needs: lambda-returns, with no replay or target network."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from learner import units
from learner.algorithms.base import Minibatch
from learner.algorithms.on_policy import OnPolicyUpdate
from learner.horizon.shaping import fit_to_rollout
from learner.inputs import Outcome, in_chunks, own_outcome, policy_inputs
from learner.returns import gae
from policies.policy import Inputs
from rollout.batch import MultiAgentBatch


class LambdaUpdate(OnPolicyUpdate):
    """Its Samples have as `target [N]` the lambda-return on `next_value`, and no advantage."""

    settings: Any

    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        """The value to bootstrap from at `inputs`, `[N]`. No gradient is taken."""
        raise NotImplementedError(f"{type(self).__name__} needs next_value(self, group, inputs).")

    def with_targets(self, rows: MultiAgentBatch, adapt: bool) -> Minibatch:
        length, settings, batch = len(rows.live), self.settings, {}
        rows = self.streams.summed(self.keeping_rewards(rows), learn=length if adapt else 0)
        with torch.no_grad():
            potentials = self.horizon.potentials(rows, settings.gamma, adapt)
            rows = units.in_q_units(rows, [self.model], adapt and settings.normalize_rewards)
            for group, own in rows.groups.items():
                inputs = policy_inputs(own)
                (value,) = in_chunks(lambda x, g=group: [self.next_value(g, x)[:, None]], inputs)
                value, (reward, discount, live) = value[..., 0], own_outcome(own, settings.gamma)
                samples = self.samples_of(own, inputs, length)
                if (potential := potentials.get(group)) is not None:
                    unit = self.model.q_scale(group).unit
                    if adapt and self.model.policies[group].has_q_values:
                        (q,) = in_chunks(partial(self._q, group), samples.inputs, own.discrete)
                        outcome = Outcome(reward * unit, discount, live)
                        fit_to_rollout(
                            [potential], outcome, value * unit, settings.lam, q[..., 0] * unit
                        )
                    reward = reward + potential.shaping / unit
                target = value[:-1] + gae(reward, discount, value, live, settings.lam)
                batch[group] = samples._replace(target=target)
        return batch

    def _q(self, group: str, inputs: Inputs, discrete: Tensor) -> list[Tensor]:
        q = self.model.policies[group].branches.chosen(self.model.q_values(group, inputs), discrete)
        return [q.sum(1, keepdim=True)]

    def metric_units(self) -> dict[tuple[str, str], float]:
        return units.metric_units(self.model)
