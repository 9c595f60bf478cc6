"""A loss of your own, added to any algorithm's: it keeps a policy near a learned habit.

    rollick train ppo CartPole-v1 --set 'losses=[examples/own_loss.py:Habit]'

The habit is one distribution of actions for all observations. The policy pays for departing from
it, and the habit follows the policy, so the policy heeds its observation only where that pays
(Galashov et al. 2019).
"""

import torch
from torch import nn

from rollick import extend


class Habit(extend.Loss):
    def __init__(self, policy, weight=0.01):
        super().__init__(policy)
        self.weight = weight
        # Parameters are trained and saved with the run.
        self.logits = nn.Parameter(torch.zeros(1, policy.choices))
        self.mean = nn.Parameter(torch.zeros(policy.continuous))

    def forward(self, output, samples):
        """One number for each sample: the KL for the choices, and a distance for the rest."""
        distance = 0.5 * (output.mean - self.mean).square().sum(1)
        if self.policy.choices:
            own = output.branches.log_softmax(output.scores)
            habit = output.branches.log_softmax(self.logits)
            distance = distance + (own.exp() * (own - habit)).sum(1)
        return self.weight * distance
