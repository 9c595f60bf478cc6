"""Keeps a Gaussian policy's mean within reach of its bounds.

All draws beyond a bound are executed alike. A mean that has drifted far out therefore gets no
gradient, and its action stays at the bound even where another has become better.
"""

import torch

from learner.algorithms.base import Minibatch, Samples
from policies.heads import StochasticPolicy
from policies.model import Model

# A draw costs this much advantage for each deviation that it lies beyond the margin.
WEIGHT, MARGIN = 0.1, 3.0


@torch.no_grad()
def pulled_to_bounds(model: Model, batch: Minibatch) -> Minibatch:
    """Lowers the advantage of draws that are far beyond a bound, and leaves the rest as they are.

    In the mean, that is the gradient of a penalty on the distance. As a part of the advantage it
    reaches every loss, also the compiled ones.
    """
    pulled = dict(batch)
    for group, policy in model.policies.items():
        samples = batch.get(group)
        if not (isinstance(policy, StochasticPolicy) and policy.continuous):
            continue
        if isinstance(samples, Samples) and samples.advantage is not None:
            beyond = (samples.continuous - policy.executed(samples.continuous)).abs()
            excess = (beyond * (-policy.log_std).exp() - MARGIN).relu().sum(-1)
            cost = torch.where(samples.live, WEIGHT * excess, 0)
            pulled[group] = samples._replace(advantage=samples.advantage - cost)
    return pulled
