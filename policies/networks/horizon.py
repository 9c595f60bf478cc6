"""How a value depends on the step count, where episodes end at a step that nothing shows."""

import torch
from torch import Tensor, nn

from policies.networks.mlp import MLP
from policies.networks.normalizer import RewardScale

HIDDEN = (64, 64)
# Values change by about the root of the horizon in reward units, up to this many.
LARGEST_SPAN = 10.0
# The steps before the horizon that the network can tell apart well, however long it is.
LAST_STEPS = 50.0


class HorizonValue(nn.Module):
    """What a state is worth at a later step of its episode, less what it is worth at step 0.

    Steps beyond `horizon` all count alike, so values do not fall towards a later truncation.
    """

    horizon: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.tower = MLP(size + 2, HIDDEN, 1, "relu", gain=0.01)
        self.reward_scale = RewardScale()
        self.register_buffer("horizon", torch.ones(()))

    @property
    def unit(self) -> Tensor:
        return self.reward_scale.unit * self.horizon.sqrt().clamp(max=LARGEST_SPAN)

    def forward(self, features: Tensor, clock: Tensor) -> Tensor:
        """`[N]` in the environment's units, from `features [N, size]` and `clock [N, 1]`."""
        clock = clock.minimum(self.horizon)
        elapsed, nearness = clock / self.horizon, ((clock - self.horizon) / LAST_STEPS).exp()
        inputs = torch.cat([features, 2 * elapsed - 1, 2 * nearness - 1], dim=1)
        return ((clock > 0) * self.tower.forward(inputs) * self.unit).squeeze(1)

    @torch.no_grad()
    def observe(self, reward: Tensor, live: Tensor) -> None:
        """Follows the scale of the rewards, and keeps every value as it was."""
        factor = self.reward_scale.update(reward.reshape(-1, 1), live.flatten())
        for parameter in self.tower.last.parameters():
            parameter.mul_(factor)
