"""The streams of constraints. Each is an entry of `info`, whose weight a multiplier sets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from learner.device.upload import to_device
from learner.rewards.multipliers import Multipliers
from policies.model import load_arrays, to_arrays
from policies.networks.normalizer import RewardScale
from rollout.batch import Batch, MultiAgentBatch, Rollout


class Costs(nn.Module):
    """`scale` has the unit of the environment's reward, and then that of each cost."""

    def __init__(self, limits: Mapping[str, float], period: float) -> None:
        super().__init__()
        self.names, self.multipliers = list(limits), Multipliers(limits, period)
        self.scale = RewardScale(1 + len(limits))

    def of(self, batch: Batch) -> list[Tensor]:
        """Each cost of each row, `[T, B, A]`."""
        assert batch.info
        return [batch.info[name] for name in self.names]

    def add_episodes(self, rollouts: Sequence[Rollout]) -> None:
        costs = np.concatenate([rollout.costs for rollout in rollouts])
        self.multipliers.add(costs, sum(rollout.steps for rollout in rollouts))

    def observe(self, rows: MultiAgentBatch) -> None:
        for batch in rows.groups.values():
            both = torch.stack([batch.reward, *self.of(batch)], dim=3)
            self.scale.update(both.flatten(0, 2), batch.live.flatten())

    def prices(self) -> Tensor:
        """`[K]`, on the device: the reward that one unit of each cost is worth."""
        unit = self.scale.unit
        values = to_device(torch.tensor(self.multipliers.values).float(), unit.device)
        return values * unit[0] / unit[1:]

    def to_arrays(self) -> dict[str, Any]:
        return {"module": to_arrays(self), "multipliers": self.multipliers.to_arrays()}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        load_arrays(self, arrays["module"])
        self.multipliers.load_arrays(arrays["multipliers"])
