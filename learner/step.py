"""One gradient step: plain, or recorded and replayed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from learner.algorithms.base import Found, Scalar, Stats
from learner.algorithms.cloning import Cloning
from learner.device.cuda_graphs import Recorded, Recorder
from learner.device.upload import to_device
from learner.optimizer import Adam

Loss = Callable[[Any, Scalar], tuple[Tensor, Found]]


class StepInputs(NamedTuple):
    """All that varies from one gradient step to the next."""

    samples: Any
    progress: Scalar
    lr: Scalar
    cloning_weight: Scalar


class GradientStep:
    """Adds the loss of `cloning` to the one given. With a `recorder`, steps are replayed."""

    def __init__(
        self,
        optimizer: Adam,
        cloning: Cloning | None,
        recorder: Recorder | None,
        notices: list[tuple[int, str]],
    ) -> None:
        self.optimizer, self.cloning, self.notices = optimizer, cloning, notices
        self.recorded: Recorded | None = None
        if recorder:
            self.record_with(recorder)

    def record_with(self, recorder: Recorder) -> None:
        self.recorded = Recorded(self.plain, recorder, self.optimizer.tensors, self._notify)

    def _notify(self, level: int, message: str) -> None:
        self.notices.append((level, message))

    def schedule(self, progress: float, lr: float, cloning_weight: float) -> None:
        """Sets the schedules' values for the steps that follow."""
        self._schedules: Any = progress, lr, cloning_weight
        if self.recorded:
            device = self.optimizer.flat.device
            self._schedules = to_device(torch.tensor(self._schedules), device).unbind()

    def __call__(self, loss: Loss[Found], samples: Any) -> Found:
        found, stats = (self.recorded or self.plain)(loss, StepInputs(samples, *self._schedules))
        if self.cloning and stats:
            self.cloning.stats = stats
        return found

    def plain(self, loss_of: Loss[Found], inputs: StepInputs) -> tuple[Found, Stats]:
        """Cloning's statistics are a result too, because a replay runs none of this Python."""
        loss, found = loss_of(inputs.samples, inputs.progress)
        loss, stats = self._add_cloning(loss, inputs.cloning_weight)
        self.optimizer.apply(self.optimizer.gradients(loss), inputs.lr, loss)
        return found, stats

    def with_cloning(self, loss: Tensor, weight: Scalar) -> Tensor:
        return self._add_cloning(loss, weight)[0]

    def _add_cloning(self, loss: Tensor, weight: Scalar) -> tuple[Tensor, Stats]:
        if self.cloning and (isinstance(weight, Tensor) or weight):
            cloning_loss, stats = self.cloning.loss()
            return loss + weight * cloning_loss, stats
        return loss, {}
