"""Conservative Q-learning (Kumar et al. 2020, equation 4): double DQN that holds down the values
of the choices that the data do not show.

The paper's term lowers a value by the policy's probability over the logs', however many steps show
that choice. Here it lowers it by at most `prior_steps` over their number.
"""

from typing import Any

import torch
from torch import Tensor

from learner import losses
from learner.algorithms.base import Context, Samples
from learner.algorithms.offline import OfflineUpdate
from learner.statistics import Stats
from policies.policy import Inputs

# A choice is held below the least possible value only to stay this far behind the best one.
MARGIN = 0.25
# One that has fallen further is pulled back with this weight.
PULL_BACK = 0.1


class CQL(OfflineUpdate):
    def __init__(self, context: Context, settings: Any) -> None:
        super().__init__(context, settings, target_every=settings.target_every)

    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        policy = self.model.policies[group]
        _, best = policy.greedy(policy.forward(inputs))
        return policy.branches.chosen(self.target.q_values(group, inputs), best).sum(1)

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        branches = self.model.policies[group].branches
        scores = self.model.q_values(group, samples.inputs)
        logged = branches.chosen(scores, samples.discrete)
        q = logged.sum(1)
        q_loss = losses.td_loss(q, samples.target, huber=False)
        # The log-sum-exp of the legal values less the logged one's is a softmax's cloning loss.
        log_probs = branches.log_softmax(scores)
        gap = bc_loss = losses.negative_log_likelihood(branches.chosen(log_probs, samples.discrete))
        if group in self.coverage:
            down, up = self._pushes(group, samples, scores.detach(), log_probs.detach().exp())
            gap = (down * scores).sum(1) - (up * logged).sum(1)
        stats = {"q_loss": q_loss, "bc_loss": bc_loss, "q_mean": q, "td_error": q - samples.target}
        return samples.mean(0.5 * q_loss + self.settings.conservative_weight * gap), stats

    def _pushes(
        self, group: str, samples: Samples, scores: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient of that cloning loss, within limits: `[N, M]` down on the choices that were
        not taken, and `[N, K]` up on those that were.
        """
        branches, prior = self.model.policies[group].branches, self.settings.prior_steps
        share, similar = self.covered(group, samples)
        similar = similar.unsqueeze(1)
        down = torch.where(share * similar < prior, probs, probs.minimum(prior / similar))
        down = down.scatter(1, samples.discrete + branches.starts, 0)

        low, high = (end / self.model.q_scale(group).unit for end in self.value_range[group])
        best = branches.max(scores)
        behind = best[:, branches.owner] - scores
        above_low = best.sum(1, keepdim=True) - behind - low
        is_lowest = (above_low <= 0) & (behind >= MARGIN) & (probs > 0)
        is_highest = branches.chosen(scores, samples.discrete).sum(1, keepdim=True) >= high
        up = torch.where(is_highest, 0, branches.sum(torch.where(is_lowest, 0, down)))
        return torch.where(is_lowest, PULL_BACK * above_low, down), up
