"""Fitted Q evaluation (Le et al. 2019): a fixed policy's values, from logged steps alone."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from learner.optimizer import Adam, gradients_of
from policies.model import use_kernels
from policies.networks.mlp import MLP

HIDDEN, MINIBATCH, LR = (64, 64), 256, 3e-3
# Targets are renewed this many times for each step of the horizon, within these bounds.
ROUNDS_PER_STEP, ROUNDS, STEPS_PER_ROUND = 5, (100, 2000), 16


class Steps(NamedTuple):
    """`[R, ...]` rows, in which each of `rows` is a step and the next row is what followed.

    `logged` and `chosen` are the features joined with the action taken, and with the policy's.
    """

    logged: Tensor
    chosen: Tensor
    reward: Tensor
    discount: Tensor
    rows: Tensor


def fit(steps: Steps, horizon: float, scale: float, compiled: bool) -> Callable[[Tensor], Tensor]:
    """The policy's Q-function, of features joined with an action. Returns are about `scale`."""
    network = MLP(steps.logged.shape[1], HIDDEN, 1, "relu", gain=0.01)
    weights = dict(network.named_parameters())
    adam = Adam(weights, max_grad_norm=10.0)
    if compiled:
        use_kernels(network)
        adam.use_kernels()
    reward = steps.reward / scale
    # No return lies outside these, and a network that strays there would feed on itself.
    low, high = reward.min().clamp(max=0) * horizon, reward.max().clamp(min=0) * horizon

    @torch.no_grad()
    def value(inputs: Tensor) -> Tensor:
        return network.forward(inputs)[:, 0].clamp(low, high)

    rounds = min(max(int(ROUNDS_PER_STEP * horizon), ROUNDS[0]), ROUNDS[1])
    for done in range(rounds):
        rows = steps.rows[torch.randint(len(steps.rows), (STEPS_PER_ROUND * MINIBATCH,))]
        targets = reward[rows] + steps.discount[rows] * value(steps.chosen[rows + 1])
        pairs = zip(steps.logged[rows].split(MINIBATCH), targets.split(MINIBATCH), strict=True)
        for inputs, target in pairs:
            loss = (network.forward(inputs)[:, 0] - target).square().mean()
            adam.apply(gradients_of(loss, list(weights.values())), LR * (1 - done / rounds))
    return lambda inputs: value(inputs) * scale
