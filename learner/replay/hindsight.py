"""Hindsight experience replay (Andrychowicz et al. 2017), with its strategy "future"."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from learner.device.upload import to_device
from learner.replay.buffer import Draw, Replay

# From achieved and desired goals as they are stored, `[N, ...]`, to `[N]`.
OfGoals = Callable[[np.ndarray, np.ndarray], np.ndarray]
# A new goal is taken from at most this many steps ahead.
FURTHEST = 1000


@dataclass(frozen=True)
class Hindsight:
    """`achieved` and `desired` name the goals' parts. A `share` of the draws gets a new goal."""

    achieved: str
    desired: str
    reward: OfGoals
    terminated: OfGoals | None
    share: float

    def relabel(self, replay: Replay, draw: Draw) -> None:
        """Changes the draw in place. What a step paid or ended apart from its goal stays."""
        ((group, batch),) = draw.rows.groups.items()
        chosen = np.flatnonzero(replay.rng.random(len(draw.items)) < self.share)
        if not len(chosen):
            return
        columns, later = (
            to_device(torch.from_numpy(index), replay.device)
            for index in (chosen, replay.later_rows(draw.items[chosen], FURTHEST))
        )
        desired, goal = batch.obs[self.desired], replay.ring.groups[group].obs[self.achieved][later]
        old = desired[:-1, columns]
        desired[:, columns] = goal

        live = batch.live[:, columns]
        goals = batch.obs[self.achieved][1:, columns], old, desired[:-1, columns]
        reached, was, now = (tensor[live].cpu().numpy() for tensor in goals)

        def change(tensor: torch.Tensor, compute: Callable[[np.ndarray], np.ndarray]) -> None:
            values = tensor[:, columns]
            values[live] = torch.from_numpy(compute(values[live].cpu().numpy())).to(values)
            tensor[:, columns] = values

        reward, ends = self.reward, self.terminated
        change(batch.reward, lambda paid: paid - reward(reached, was) + reward(reached, now))
        if ends:
            change(batch.terminated, lambda over: over & ~ends(reached, was) | ends(reached, now))
