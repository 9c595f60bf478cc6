"""Hindsight experience replay (Andrychowicz et al. 2017), with its strategy "future"."""

from dataclasses import dataclass

import numpy as np
import torch

from learner.device.upload import to_device
from learner.replay.buffer import Draw, Replay
from learner.replay.goal_watch import GoalWatch
from rollout.batch import MultiAgentBatch

# A new goal is taken from at most this many steps ahead.
FURTHEST = 1000


@dataclass(frozen=True)
class Hindsight:
    """`achieved` and `desired` name the goals' parts. A `share` of the draws gets a new goal."""

    achieved: str
    desired: str
    watch: GoalWatch
    share: float

    def observe(self, rows: MultiAgentBatch) -> None:
        """Call with all new rows."""
        (batch,) = rows.groups.values()
        goals = batch.obs[self.achieved][1:], batch.obs[self.desired][:-1]
        steps = *goals, batch.reward, batch.terminated
        self.watch.add(*(tensor[batch.live].cpu().numpy() for tensor in steps))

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

        before, after = self.watch.reward(reached, was), self.watch.reward(reached, now)
        ended, ends = self.watch.ends(reached, was, before), self.watch.ends(reached, now, after)

        reward, terminated = batch.reward[:, columns], batch.terminated[:, columns]
        reward[live] = torch.from_numpy(reward[live].cpu().numpy() - before + after).to(reward)
        over = terminated[live].cpu().numpy() & ~ended | ends
        terminated[live] = torch.from_numpy(over).to(terminated)
        batch.reward[:, columns], batch.terminated[:, columns] = reward, terminated
