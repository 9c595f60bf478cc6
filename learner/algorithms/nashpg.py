"""NashPG (Yu et al. 2025): PPO for every player at once, held near a copy of the policy.

Where players hide information, plain policy gradients circle around an equilibrium. The KL to that
copy, the magnet, turns the circle into a spiral, and each new copy moves its end nearer to Nash.
"""

import copy
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from learner import losses
from learner.algorithms.base import Context, Samples, TrainBatch
from learner.algorithms.ppo import PPO, PPOConfig
from policies.policy import Output


class NashPGConfig(PPOConfig, Protocol):
    magnet_weight: float
    magnet_every: int


class NashPG(PPO):
    settings: NashPGConfig

    def __init__(self, context: Context, settings: NashPGConfig) -> None:
        super().__init__(context, settings)
        self.magnets = copy.deepcopy(self.model.policies)
        self.magnet = nn.ModuleDict(self.magnets).requires_grad_(False)
        self.batches = 0

    def update(self, train_batch: TrainBatch) -> None:
        if self.batches % self.settings.magnet_every == 0:
            ours, theirs = self.magnet.state_dict(), self.model.policy.state_dict()
            for name, tensor in ours.items():
                tensor.copy_(theirs[name])
        self.batches += 1
        super().update(train_batch)

    def penalty(
        self, group: str, output: Output, samples: Samples
    ) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            magnet = self.magnets[group].forward(samples.inputs)
        kl = losses.gaussian_kl(output.mean, output.log_std, magnet.mean, magnet.log_std)
        if (branches := output.branches).count:
            log_probs = branches.log_softmax(output.scores), branches.log_softmax(magnet.scores)
            kl = kl + losses.categorical_kl(*log_probs)
        return self.settings.magnet_weight * kl, {"magnet_kl": kl.detach()}

    def to_arrays(self) -> dict[str, Any]:
        return {"batches": self.batches}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        self.batches = arrays["batches"]
