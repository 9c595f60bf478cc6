"""Conservative Q-learning (Kumar et al. 2020, equation 4): double DQN that holds down the values
of the choices that the data do not show.
"""

from typing import Any

from torch import Tensor

from learner import losses
from learner.algorithms.base import Context, Samples
from learner.algorithms.off_policy import ReplayUpdate
from learner.statistics import Stats
from policies.policy import Inputs


class CQL(ReplayUpdate):
    settings: Any

    def __init__(self, context: Context, settings: Any) -> None:
        super().__init__(context, settings, target_every=settings.target_every)

    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        policy = self.model.policies[group]
        _, best = policy.greedy(policy.forward(inputs))
        return policy.branches.chosen(self.target.q_values(group, inputs), best).sum(1)

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        branches = self.model.policies[group].branches
        scores = self.model.q_values(group, samples.inputs)
        q = branches.chosen(scores, samples.discrete).sum(1)
        q_loss = losses.td_loss(q, samples.target, huber=False)
        # The log-sum-exp of the legal values less the logged one's is a softmax's cloning loss.
        log_prob = branches.chosen(branches.log_softmax(scores), samples.discrete)
        gap = losses.negative_log_likelihood(log_prob)
        stats = {"q_loss": q_loss, "bc_loss": gap, "q_mean": q, "td_error": q - samples.target}
        return samples.mean(0.5 * q_loss + self.settings.conservative_weight * gap), stats
