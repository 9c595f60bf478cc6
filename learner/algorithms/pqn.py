"""PQN (Gallici et al. 2025): Q(lambda) on fresh rollouts. Layer norm keeps it stable without a
replay or a target network.
"""

from torch import Tensor

from learner import losses
from learner.algorithms.base import Samples
from learner.algorithms.lambda_returns import LambdaUpdate
from learner.statistics import Stats
from policies.policy import Inputs


class PQN(LambdaUpdate):
    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        return self.model.policies[group].branches.max(self.model.q_values(group, inputs)).sum(1)

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        q = self.model.q_values(group, samples.inputs)
        q = self.model.policies[group].branches.chosen(q, samples.discrete).sum(1)
        q_loss = losses.td_loss(q, samples.target, huber=False)
        return samples.mean(q_loss), {"q_loss": q_loss, "q_mean": q, "td_error": q - samples.target}
