"""What Q-learning and SAC share: replay at a set ratio, and a target network that trails."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from learner.algorithms.base import Delivery, GradientStepper, Scalar, Stats
from learner.device.upload import to_device
from learner.inputs import dealt, flat, team_outcome, unbound
from learner.replay.buffer import Replay
from learner.rewards.streams import Streams
from policies.model import Model, load_arrays, to_arrays
from policies.policy import Inputs
from rollout.batch import Batch, MultiAgentBatch, map_arrays

# Targets are computed for several minibatches at once, which saves most of their cost.
MOST_AT_ONCE = 16
MOST_ROWS_AT_ONCE = 4096
MOST_BYTES_AT_ONCE = 2**25
# A sequence's priority mixes its largest error with its mean (Kapturowski et al. 2019).
SHARE_OF_LARGEST = 0.9
# Statistics are reported in the environment's units: these are the powers of the reward in them.
POWERS = {"q_mean": 1, "q_loss": 2, "temperature": 1}


@dataclass(frozen=True)
class OffPolicyConfig:
    """The target is copied every `target_every` updates, or else moves by `tau` at each."""

    minibatch: int
    updates_per_step: float
    warmup: int
    normalize_rewards: bool
    priority_correction: float = 0.4
    target_every: int | None = None
    tau: float = 1.0


class Choices(NamedTuple):
    """The rows that one group learns from."""

    inputs: Inputs
    continuous: Tensor
    discrete: Tensor
    live: Tensor


class TDTarget(NamedTuple):
    """What a group's or a team's values should be.

    `weight` is each sample's share of the loss. It corrects for the odds of the draw.
    """

    target: Tensor
    live: Tensor
    weight: Tensor | None = None
    state: dict[str, Tensor] | None = None


class Targets(NamedTuple):
    choices: dict[str, Choices]
    td_targets: dict[str, TDTarget]


class Objective(Protocol):
    def targets(self, rows: MultiAgentBatch, length: int, target: Model) -> Targets:
        """For the first `length` rows, as `[length, B, A, ...]`."""

    def loss(self, targets: Targets) -> tuple[Tensor, dict[str, Tensor], Stats]:
        """On samples `[N, ...]`: the loss, the error of each goal, and statistics."""


class OffPolicy:
    def __init__(
        self,
        model: Model,
        objective: Objective,
        streams: Streams,
        replay: Replay,
        config: OffPolicyConfig,
    ) -> None:
        self.model, self.objective, self.streams = model, objective, streams
        self.replay, self.config = replay, config
        self.target = copy.deepcopy(model).requires_grad_(False)
        self.device = next(model.parameters()).device
        self.length = replay.window if replay.sequences else 1
        self.items = max(config.minibatch // (replay.unroll if replay.sequences else 1), 1)
        drawn = self.items * (replay.window + 1) * replay.nbytes / (replay.blocks * replay.unroll)
        by_size = min(MOST_ROWS_AT_ONCE // config.minibatch, int(MOST_BYTES_AT_ONCE / drawn))
        self.at_once = min(max(by_size, 1), MOST_AT_ONCE)
        self.owed, self.updates = 0.0, 0

    def update(self, delivery: Delivery, progress: float, gradient_step: GradientStepper) -> Stats:
        config, replay = self.config, self.replay
        replay.add(delivery.on_host(), delivery.columns, delivery.steps)
        past_warmup = min(max(replay.steps - config.warmup, 0), delivery.steps)
        self.owed += past_warmup * config.updates_per_step
        stats: Stats = {}
        if not replay.ready:
            return stats
        while self.owed >= 1:
            count = min(int(self.owed), self.at_once)
            if config.target_every:
                count = min(count, config.target_every - self.updates % config.target_every)
            if not self.updates:
                self.update_target(1.0)  # the normalisers have been fitted since it was made
            stats = self._learn(count, progress, gradient_step)
            self.owed -= count
            self.updates += count
            if not config.target_every:
                self.update_target(1 - (1 - config.tau) ** count)
            elif self.updates % config.target_every == 0:
                self.update_target(1.0)
        unit = self.model.q_scale(list(self.model.policies)[-1]).unit
        return {
            name: (x.detach() * unit ** POWERS.get(name, 0), live)
            for name, (x, live) in stats.items()
        }

    def _in_q_units(self, rows: MultiAgentBatch, adapt: bool) -> MultiAgentBatch:
        """With rewards in the unit of the Q-values. With `adapt`, that unit first follows them."""
        if not self.config.normalize_rewards:
            return rows
        groups, team = (
            {},
            None if self.model.model_config.team == "none" else team_outcome(rows, 1.0),
        )
        for group, batch in rows.groups.items():
            scale, learned = self.model.q_scale(group), team or batch
            if adapt:
                factor = scale.update(learned.reward.reshape(-1, 1), learned.live.flatten())
                self.model.rescale_q(group, factor)
                self.target.rescale_q(group, factor)
            groups[group] = batch._replace(reward=batch.reward / scale.unit)
        return rows._replace(groups=groups)

    def _learn(self, count: int, progress: float, gradient_step: GradientStepper) -> Stats:
        """Draws `count` minibatches and takes a step on each."""
        draw = self.replay.draw(count * self.items)
        rows = map_arrays(lambda tensor: to_device(tensor, self.device), draw.rows)
        rows = self.streams.summed(rows, learn=self.length)  # only now, so that none is stale
        rows = self._in_q_units(rows, adapt=True)
        with torch.no_grad():
            targets = self.objective.targets(rows, self.length, self.target)
        weight: Scalar = 1.0
        if self.replay.tree:  # Schaul et al. 2016
            exponent = np.interp(progress, [0, 1], [self.config.priority_correction, 1])
            odds = draw.odds.reshape(count, -1)
            weights = (odds.min(1, keepdims=True) / odds) ** exponent
            weight = to_device(torch.from_numpy(weights).float().view(1, -1, 1), self.device)
        minibatches, errors = _weighted(targets, weight, partial(dealt, count=count)), []
        for minibatch in unbound(minibatches, count):
            error, stats = gradient_step(self.loss, minibatch)
            if self.replay.tree:
                errors.append(map_arrays(torch.clone, error))
        if self.replay.tree:
            self.replay.prioritize(draw.items, self._priorities(errors, minibatches.td_targets))
        return stats

    def loss(self, targets: Targets, progress: Scalar) -> tuple[Tensor, tuple[Any, Stats]]:
        loss, errors, stats = self.objective.loss(targets)
        return loss, (errors, stats)

    @torch.no_grad()
    def _priorities(
        self, errors: list[dict[str, Tensor]], td_targets: dict[str, TDTarget]
    ) -> np.ndarray:
        shape = len(errors), self.length, self.items, -1
        error = torch.cat(
            [torch.stack([e[name] for e in errors]).view(shape) for name in td_targets], 3
        )
        live = torch.cat([td_target.live.reshape(shape) for td_target in td_targets.values()], 3)
        error = torch.where(live, error.abs(), 0)
        mean = error.sum((1, 3)) / live.sum((1, 3)).clamp(min=1)
        return mean.lerp(error.amax((1, 3)), SHARE_OF_LARGEST).flatten().cpu().numpy()

    @torch.no_grad()
    def update_target(self, share: float) -> None:
        torch._foreach_lerp_(list(self.target.parameters()), list(self.model.parameters()), share)
        for mine, theirs in zip(self.target.buffers(), self.model.buffers(), strict=True):
            mine.copy_(theirs)

    def whole_loss(self, rows: MultiAgentBatch, progress: float) -> Tensor:
        with torch.no_grad():
            rows = self._in_q_units(self.streams.summed(rows, learn=0), adapt=False)
            targets = self.objective.targets(rows, len(rows.live), self.target)
        return self.objective.loss(_weighted(targets, 1.0, lambda t: t.flatten(0, 2)))[0]

    def to_arrays(self) -> dict[str, Any]:
        state = {"target": to_arrays(self.target), "owed": self.owed, "updates": self.updates}
        return state | (
            {"replay": self.replay.to_arrays()} if self.replay.config.save_replay else {}
        )

    def load_arrays(self, arrays: Mapping[str, Any]) -> str | None:
        load_arrays(self.target, arrays["target"])
        self.owed, self.updates = arrays["owed"], arrays["updates"]
        if "replay" in arrays and self.replay.load_arrays(arrays["replay"]):
            return None
        why = "was saved with other settings" if "replay" in arrays else "was not saved"
        return f"The replay {why}, so it is refilled for {self.config.warmup:,} steps first."


def choices(batch: Batch, inputs: Inputs, length: int) -> Choices:
    whole = Choices(inputs, batch.continuous, batch.discrete, batch.live)
    return map_arrays(lambda tensor: tensor[:length], whole)


def pick(tensor: Tensor, rows: Tensor) -> Tensor:
    """From each column of `tensor [T, B, A, ...]`, the `rows [R, B, A]`, as `[R * B * A, ...]`."""
    columns = torch.arange(rows[0].numel(), device=rows.device)
    index = torch.add(columns, rows.flatten(1), alpha=len(columns))
    return tensor.flatten(0, 2).index_select(0, index.flatten())


def evaluate_at(function: Callable[[Inputs], Tensor], inputs: Inputs, rows: Tensor) -> Tensor:
    """`function` at the `rows [R, B, A]` of each column. With memory, all rows must be run."""
    if inputs.first is None:
        return function(map_arrays(lambda tensor: pick(tensor, rows), inputs)).view(rows.shape)
    return function(flat(inputs)).view(inputs.first.shape).gather(0, rows)


def weighted_mean(td_target: TDTarget, losses: Tensor) -> Tensor:
    assert td_target.weight is not None
    return losses.where(td_target.live, 0).dot(td_target.weight)


def _weighted(targets: Targets, weight: Scalar, shaped: Callable[[Tensor], Tensor]) -> Targets:
    """`shaped` lays each minibatch's samples along the last of the leading axes."""
    samples = map_arrays(shaped, targets)
    for name, td_target in samples.td_targets.items():
        share = shaped(targets.td_targets[name].live * weight) / td_target.live.sum(-1, True).clamp(
            min=1
        )
        samples.td_targets[name] = td_target._replace(weight=share)
    return samples
