"""Behavioural cloning alone, which is `bc`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from learner.algorithms.base import (
    HELD_OUT_EVERY,
    HELD_OUT_UNTIL,
    Context,
    Minibatch,
    Samples,
    TrainBatch,
    Update,
)
from learner.statistics import Stats
from rollout.batch import MultiAgentBatch


class BehavioralCloning(Update):
    """The workers' steps only set the pace, and show how well the policy plays."""

    observes_rollouts = False

    def __init__(self, context: Context, updates_per_step: float) -> None:
        super().__init__(context)
        self.cloning, self.updates_per_step, self.pending = context.cloning, updates_per_step, 0.0
        # These are the only data that it will learn from.
        for data in filter(None, (self.cloning.data, self.cloning.held_out)):
            for group, demos in data.tensors.items():
                self.model.policies[group].encoder.observe(demos.obs, demos.live)

    def update(self, train_batch: TrainBatch) -> None:
        if self.run_progress >= HELD_OUT_UNTIL:
            self.cloning.release_held_out()
        count, self.pending = divmod(self.pending + train_batch.steps * self.updates_per_step, 1)
        for _ in range(int(count)):
            self.learn(self.cloning.draw())
            if self.cloning.held_out and self.updates % HELD_OUT_EVERY == 0:
                self.report_held_out(self.cloning.draw(self.cloning.held_out))
            self.updates += 1

    def loss(self, group: str, samples: Samples) -> tuple[Tensor, Stats]:
        each = self.cloning.loss(group, samples)
        return samples.mean(each), {"bc_loss": each}

    def whole_batch(self, rows: MultiAgentBatch) -> Minibatch:
        return self.cloning.draw()

    def to_arrays(self) -> dict[str, Any]:
        return {"owed": self.pending, "holds_out": bool(self.cloning.held_out)}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        self.pending = arrays["owed"]
        if not arrays.get("holds_out", True):  # a longer run must not report on what it has learned
            self.cloning.release_held_out()
