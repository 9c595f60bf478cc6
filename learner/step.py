"""One gradient step: plain, compiled for the CPU, or recorded as a CUDA graph and replayed."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from learner.algorithms.base import TEAM, Loss, LossFunction, Minibatch, Scalar, Update
from learner.cloning import Cloning
from learner.device.compiled import CompiledSteps, compiled_steps
from learner.device.compiled_targets import ReplayTargets, RolloutTargets, compiled_targets
from learner.device.cuda_graphs import Recorded, Recorder
from learner.device.upload import to_device
from learner.inputs import sum_of_means
from learner.optimizer import Optimizer
from learner.statistics import NO_GROUP, Stats
from policies import data_parallel
from policies.networks.modes import to_evaluation_mode, to_training_mode
from rollout.batch import MultiAgentBatch, map_arrays

# By group, then by the name of its metric.
AddedLosses = Mapping[str, Mapping[str, Loss]]


class StepInputs(NamedTuple):
    """All that varies from one gradient step to the next."""

    minibatch: Minibatch
    progress: Scalar
    lr: Scalar
    cloning_weight: Scalar


class StepStats(NamedTuple):
    """`own` are the update's statistics, by entry. `added` are single numbers, by group."""

    own: dict[str, Stats]
    added: dict[str, dict[str, Tensor]]


class GradientStep:
    """Minimises an update's loss, plus that of `cloning` and the `added` ones.

    `updates` counts minibatches, however many steps each gets.
    """

    def __init__(
        self,
        update: Update,
        optimizer: Optimizer,
        cloning: Cloning | None,
        added: AddedLosses,
        notices: list[tuple[int, str]],
    ) -> None:
        self.update, self.optimizer, self.cloning, self.added = update, optimizer, cloning, added
        self.notices = notices
        self.recorded: Recorded | None = None
        self.compiled: CompiledSteps | None = None
        self.targets: RolloutTargets | ReplayTargets | None = None
        self.in_training_mode: list[torch.nn.Module] = []
        self.updates = 0
        self._last: tuple[Any, Any] = None, None

    def record_with(self, recorder: Recorder) -> None:
        self.recorded = Recorded(self.plain, recorder, self.optimizer.tensors, self._notify)

    def use_kernels(self) -> None:
        """The kernels take every optimiser step, and compute the gradient if they know the loss."""
        for adam in self.optimizer.groups.values():
            adam.use_kernels()
        self.compiled = None if self.added else compiled_steps(self.update, self.optimizer)
        self.targets = compiled_targets(self.compiled) if self.compiled else None

    def _notify(self, level: int, message: str) -> None:
        self.notices.append((level, message))

    def schedule(self, progress: float, lr: float, cloning_weight: float) -> None:
        """Sets the schedules' values for the steps that follow."""
        self.update.run_progress = self.update.progress = progress
        self._schedules: Any = progress, lr, cloning_weight
        if self.recorded:
            device = self.optimizer.device
            self._schedules = to_device(torch.tensor(self._schedules), device).unbind()

    def __call__(
        self, loss: LossFunction, minibatch: Minibatch, groups: Collection[str] | None = None
    ) -> dict[str, Stats]:
        task = loss, self.optimizer.stepping(groups)
        self.updates += minibatch is not self._last[0] or task == self._last[1]
        self._last = minibatch, task
        inputs = StepInputs(minibatch, *self._schedules)
        if self.recorded:  # its next call overwrites these
            self.optimizer.reclaim()
            stats = map_arrays(torch.clone, self.recorded(task, inputs))
        else:
            stats = self.plain(task, inputs)
        for group, own in stats.own.items():
            self.update.statistics.add(group, own, minibatch[group].live)
        for group, added in stats.added.items():
            self.update.statistics.add(group, added)
        return {group: {**own, "live": minibatch[group].live} for group, own in stats.own.items()}

    def plain(self, task: tuple[LossFunction, tuple[str, ...]], inputs: StepInputs) -> StepStats:
        """Every statistic is a result, because a replay runs none of this Python."""
        loss, groups = task
        self.update.progress = inputs.progress
        with self._training_mode():
            total, stats = self.total_loss(loss, inputs.minibatch, inputs.cloning_weight)
        grad_norm = self.optimizer.minimize(total, inputs.lr, groups)
        stats.added[NO_GROUP] = {"grad_norm": grad_norm}
        return stats

    def compiled_steps(self, stack: Minibatch, count: int) -> dict[str, Stats] | None:
        _, lr, cloning_weight = self._schedules
        # Among several learners each entry has its own weight, and the kernels write one gradient.
        if not self.compiled or cloning_weight or (data_parallel.current() and len(stack) > 1):
            return None
        self.updates += count
        with self._training_mode():
            return self.compiled.learn_each(stack, count, lr)

    def compiled_targets(self, rows: MultiAgentBatch) -> Minibatch | None:
        if isinstance(self.targets, RolloutTargets) and self._has_usual_targets:
            return self.targets(rows)
        return None

    def compiled_draw(
        self, rows: MultiAgentBatch, weight: Scalar, count: int
    ) -> dict[str, Stats] | None:
        _, lr, cloning_weight = self._schedules
        if cloning_weight or not (
            isinstance(self.targets, ReplayTargets) and self._has_usual_targets
        ):
            return None
        self.updates += count
        return self.targets.steps.learn_rows(self.targets(rows, weight, count), count, lr)

    @property
    def _has_usual_targets(self) -> bool:
        return not (data_parallel.current() or self.update.horizon.is_found)

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        for module in self.in_training_mode:
            to_training_mode(module)
        try:
            yield
        finally:
            for module in self.in_training_mode:
                to_evaluation_mode(module)

    def total_loss(
        self, loss: LossFunction, minibatch: Minibatch, cloning_weight: Scalar
    ) -> tuple[Tensor, StepStats]:
        terms, stats = [], StepStats({}, {})
        for group, samples in minibatch.items():
            term, stats.own[group] = _checked(loss(group, samples), samples.live)
            terms.append((term, samples.live))
        if self.cloning and (isinstance(cloning_weight, Tensor) or cloning_weight):
            for group, shown in self.cloning.draw().items():
                term = shown.mean(self.cloning.loss(group, shown))
                stats.added[group] = {"bc_loss": term}
                terms.append((cloning_weight * term, shown.live))
        for group, added in self.added.items():
            samples = minibatch[group] if group in minibatch else minibatch[TEAM].groups[group]
            output = self.update.model.policies[group].forward(samples.inputs)
            for name, module in added.items():
                term = samples.mean(module(output, samples))
                stats.added.setdefault(group, {})[name] = term
                terms.append((term, samples.live))
        return sum_of_means(terms), stats


def _checked(returned: Any, live: Tensor) -> tuple[Tensor, Stats]:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)):
        raise TypeError("a loss function must return the loss and a dict of statistics")
    loss, stats = returned
    if not isinstance(loss, Tensor) or loss.dim():
        raise TypeError("a loss must be a tensor of one number, as samples.mean(losses) gives")
    for name, value in stats.items():
        if not isinstance(value, Tensor) or (value.dim() and value.shape != live.shape):
            raise TypeError(f"the statistic {name!r} must be a tensor of shape () or [N]")
    return loss, stats
