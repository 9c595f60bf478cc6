"""A loss that predicts how the observation will change, from the policy's features and the action.

    rollick train ppo CartPole-v1 --set 'losses=[examples/next_observation.py:NextObservation]'

Where the features are learned, as with images or memory, it teaches them what the reward alone
would teach slowly (Jaderberg et al. 2017). It is logged as `next_observation_loss`.
"""

import math

import torch
from torch import nn

from rollick import extend


class NextObservation(extend.Loss):
    def __init__(self, policy, weight=1.0, width=64):
        super().__init__(policy)
        self.weight = weight
        inputs = policy.size + policy.continuous + policy.choices
        outputs = sum(math.prod(shape) for shape in policy.shapes.values())
        self.predict = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))

    def forward(self, output, samples):
        with torch.no_grad():
            change = self.joined(samples.next_obs) - self.joined(samples.inputs.obs)
        action = samples.continuous, output.branches.one_hot(samples.discrete)
        predicted = self.predict(torch.cat([output.features, *action], dim=1))
        return self.weight * (predicted - change).square().mean(1)

    def joined(self, obs):
        parts = self.policy.normalized(obs).values()
        return torch.cat([part.flatten(1) for part in parts], dim=1)
