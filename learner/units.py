"""The unit in which Q-values are learned, and how it follows the rewards."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from learner.algorithms.base import HELD_OUT, TEAM
from learner.inputs import team_outcome
from policies import data_parallel
from policies.model import Model
from policies.networks.bins import LIMIT
from policies.networks.normalizer import SMALLEST_SCALE
from rollout.batch import MultiAgentBatch

# These statistics are reported in the environment's units. Each holds this power of the reward.
POWERS = {"q_mean": 1, "td_error": 1, "q_loss": 2, "state_value_loss": 2, "temperature": 1}
# The largest return so far is at most this share of the way to the last bin.
HEADROOM = 0.9


def in_q_units(rows: MultiAgentBatch, models: Sequence[Model], adapt: bool) -> MultiAgentBatch:
    """With rewards in the first model's unit. With `adapt`, that unit first follows them, and the
    Q-values of all `models` are converted.
    """
    groups, team = {}, None if models[0].config.team == "none" else team_outcome(rows, 1.0)
    for group, batch in rows.groups.items():
        scale, learned = models[0].q_scale(group), team or batch
        if adapt:
            factor = scale.update(learned.reward.reshape(-1, 1), learned.live.flatten())
            for model in models:
                model.rescale_q(group, factor)
        groups[group] = batch._replace(reward=batch.reward / scale.unit)
    return rows._replace(groups=groups)


def metric_units(model: Model) -> dict[tuple[str, str], float]:
    units = {group: model.q_scale(group).unit.item() for group in model.policies}
    units[TEAM] = next(iter(units.values()))
    return {
        (prefix + name, group): unit**power
        for prefix in ("", HELD_OUT)
        for name, power in POWERS.items()
        for group, unit in units.items()
    }


class ReturnUnit(nn.Module):
    """The unit of one group's categorical values, whose bins cannot be converted: the deviation of
    the discounted sum of rewards, or more if the largest such sum would not fit (Lee et al. 2025).
    """

    sums: Tensor
    largest: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.register_buffer("sums", torch.zeros(3, dtype=torch.float64))  # of powers 0, 1 and 2
        self.register_buffer("largest", torch.zeros((), dtype=torch.float64))
        self._running: dict[Hashable, np.ndarray] = {}

    def observe(
        self, terminated: Tensor, live: Tensor, reward: Tensor, names: Sequence[Hashable] = ()
    ) -> None:
        """All are `[T, B, A]`. A column with a name continues the last one of that name.

        A sum goes on through a truncation, as a value does.
        """
        ends, counts, rewards = (tensor.cpu().numpy() for tensor in (terminated, live, reward))
        running, returns = np.zeros(rewards.shape[1:]), np.empty(rewards.shape)
        for column, name in enumerate(names):
            running[column] = self._running.get(name, 0)
        for t in range(len(rewards)):
            returns[t] = np.where(counts[t], self.gamma * running + rewards[t], running)
            running = np.where(ends[t], 0, returns[t])
        self._running.update(zip(names, running, strict=False))
        seen = returns[counts]
        found = len(seen), seen.sum(), np.square(seen).sum(), np.abs(seen).max(initial=0)
        sums, largest = self.sums.new_tensor(found).split([3, 1])
        self.sums.add_(data_parallel.total("the scale of returns", sums)[0])
        self._cover(largest[0])

    def allow_for(self, terminated: Tensor, live: Tensor, reward: Tensor) -> None:
        """For steps that no episode played, whose reward might go on for ever."""
        horizon = 1 / max(1 - self.gamma, 1e-3)
        self._cover((reward.abs() * live * torch.where(terminated, 1, horizon)).max().double())

    def _cover(self, value: Tensor) -> None:
        self.largest.clamp_(min=data_parallel.largest("the largest return", value))

    def unit(self) -> Tensor:
        """It is 1 until there has been a reward."""
        _, mean, square = self.sums / self.sums[0].clamp(min=1)
        deviation = (square - mean.square()).clamp(min=0).sqrt()
        unit = deviation.maximum(self.largest / (HEADROOM * LIMIT)).clamp(min=SMALLEST_SCALE)
        return unit.where(self.largest > 0, 1)
