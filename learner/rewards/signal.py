"""What a reward signal is given, and what it must give. Users write theirs against this."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from policies.networks.encoders import Encoder
from policies.spec import Spec


class Transitions(NamedTuple):
    """`N` steps of one group of agents, as tensors that must not be written to.

    `obs` and `next_obs` hold each part of the observation by name, unnormalised. `continuous
    [N, C]` is the action as executed, in [-1, 1] where it is bounded, and `discrete [N, K]`
    counts from zero. Results are ignored where `live [N]` is false.
    """

    obs: dict[str, Tensor]
    continuous: Tensor
    discrete: Tensor
    next_obs: dict[str, Tensor]
    terminated: Tensor
    live: Tensor


class RewardSignal(nn.Module):
    """Turns steps into one more stream of rewards, and may learn from them.

    Each group of agents gets its own. Its parameters and buffers are saved with the run. With
    `novelty` true, rewards are divided by their running deviation, and under actor-critic their
    value flows into the next episode.
    """

    novelty = False

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    def encoder(self) -> Encoder:
        """A new module from `obs` to `[N, size]` features. Keep it as an attribute.

        Its normaliser then follows the observations.
        """
        return Encoder([part.without_scored_rows() for part in self.spec.inputs], normalize=True)

    def reward(self, steps: Transitions) -> Tensor:
        """`[N]`, computed without gradients whenever the steps are learned from."""
        raise NotImplementedError(f"{type(self).__name__} needs a method reward(self, steps).")

    def losses(self, steps: Transitions) -> dict[str, Tensor]:
        """Losses `[N]` by name. Their sum is minimised, and each is in the metrics."""
        return {}


def action_size(spec: Spec) -> int:
    return spec.continuous + sum(spec.branches)


def action_vector(spec: Spec, continuous: Tensor, discrete: Tensor) -> Tensor:
    """`[N, action_size]`: the continuous part, then each branch one-hot."""
    hot = [
        discrete[:, branch, None] == torch.arange(size, device=discrete.device)
        for branch, size in enumerate(spec.branches)
    ]
    return torch.cat([continuous, *hot], dim=1)
