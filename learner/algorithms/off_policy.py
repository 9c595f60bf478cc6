"""What updates on a replay share: draws at a set ratio, TD targets, and a target network."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from learner.algorithms.base import TEAM, Context, Delivery, Minibatch, Samples, Scalar, Update
from learner.device.upload import to_device
from learner.inputs import (
    Outcome,
    as_samples,
    flat,
    own_outcome,
    policy_inputs,
    split_columns,
    take_rows,
    team_outcome,
)
from learner.returns import n_step
from learner.statistics import Stats
from policies import data_parallel
from policies.model import Model, load_arrays, to_arrays
from policies.policy import Inputs
from rollout.batch import Batch, MultiAgentBatch, map_arrays

# Targets are computed for several minibatches at once, which saves most of their cost. Twice as
# many are taken where neither the target network nor a priority would change in between.
MOST_AT_ONCE = 16
MOST_ROWS_AT_ONCE = 4096
MOST_BYTES_AT_ONCE = 2**25
# A sequence's priority mixes its largest error with its mean (Kapturowski et al. 2019).
SHARE_OF_LARGEST = 0.9
# These statistics are reported in the environment's units. Each holds this power of the reward.
POWERS = {"q_mean": 1, "td_error": 1, "q_loss": 2, "temperature": 1}


class OffPolicyConfig(Protocol):
    gamma: float
    n_step: int
    minibatch: int
    updates_per_step: float
    warmup: int
    normalize_rewards: bool
    priority_correction: float


class ReplayUpdate(Update):
    """Its Samples have `weight`, and as `target [N]` the n-step return on `next_value`.

    `self.target` is a copy of the model. It is refreshed every `target_every` updates, or else
    moves by `tau` at each. A loss that reports `td_error [N]` can have prioritised replay.
    """

    target: Model

    def __init__(
        self,
        context: Context,
        settings: OffPolicyConfig,
        tau: float = 0.005,
        target_every: int | None = None,
    ) -> None:
        super().__init__(context)
        if (replay := context.replay) is None:
            raise TypeError('a ReplayUpdate needs an Algorithm with data="replay"')
        self.settings, self.replay = settings, replay
        self.tau, self.target_every = tau, target_every
        vars(self)["target"] = copy.deepcopy(self.model).requires_grad_(False)
        self.device = next(self.model.parameters()).device
        self.length = replay.window if replay.sequences else 1
        self.items = max(settings.minibatch // (replay.unroll if replay.sequences else 1), 1)
        drawn = self.items * (replay.window + 1) * replay.nbytes / (replay.blocks * replay.unroll)
        by_size = min(MOST_ROWS_AT_ONCE // settings.minibatch, int(MOST_BYTES_AT_ONCE / drawn))
        most = MOST_AT_ONCE if replay.tree or not target_every else 2 * MOST_AT_ONCE
        self.at_once = min(max(by_size, 1), most)
        self.pending = 0.0
        both = self.target, self.model
        self._weight_lists: list[list[Tensor]] = [list(model.parameters()) for model in both]
        self._buffer_lists = [list(model.buffers()) for model in both]

    def next_value(self, group: str, inputs: Inputs) -> Tensor:
        """The value to bootstrap from at `inputs`, `[N]`. No gradient is taken."""
        raise NotImplementedError(f"{type(self).__name__} needs next_value(self, group, inputs).")

    def update(self, delivery: Delivery) -> None:
        settings, replay = self.settings, self.replay
        replay.add(delivery.on_host(), delivery.columns, delivery.steps)
        past_warmup = min(max(replay.steps - settings.warmup, 0), delivery.steps)
        self.pending += past_warmup * settings.updates_per_step
        if self.pending < 1 or not data_parallel.all_learners("a draw", replay.ready):
            return
        while self.pending >= 1:
            count = min(int(self.pending), self.at_once)
            if self.target_every:
                count = min(count, self.target_every - self.updates % self.target_every)
            if not self.updates:
                self.update_target(1.0)  # the normalisers have been fitted since it was made
            self.pending -= count
            self._learn_from_draw(count)
            if not self.target_every:
                self.update_target(1 - (1 - self.tau) ** count)
            elif self.updates % self.target_every == 0:
                self.update_target(1.0)

    def _learn_from_draw(self, count: int) -> None:
        draw = self.replay.draw(count * self.items)
        rows = map_arrays(lambda tensor: to_device(tensor, self.device), draw.rows)
        rows = self.streams.summed(rows, learn=self.length)  # only now, so that none is stale
        with torch.no_grad():
            batch = self.targets(self._in_q_units(rows, adapt=True), self.length)
        weight: Scalar = 1.0
        if self.replay.tree:  # Schaul et al. 2016
            exponent = np.interp(self.run_progress, [0, 1], [self.settings.priority_correction, 1])
            odds = draw.odds.reshape(count, -1)
            weights = (odds.min(1, keepdims=True) / odds) ** exponent
            weight = to_device(torch.from_numpy(weights).float().view(1, -1, 1), self.device)
        found = self.learn_each(_weighted(batch, weight, partial(split_columns, count=count)))
        if self.replay.tree:
            self.replay.prioritize(draw.items, self._priorities(found, count))

    def targets(self, rows: MultiAgentBatch, length: int) -> Minibatch:
        """The first `length` of the drawn `rows` as samples, still `[length, B, A, ...]`."""
        batch = {}
        for group, own in rows.groups.items():
            inputs = policy_inputs(own)
            value_at = partial(evaluate_at, partial(self.next_value, group), inputs)
            target = self.td_target(own_outcome(own, self.settings.gamma), length, value_at)
            batch[group] = first_rows(own, inputs, length)._replace(target=target)
        return batch

    def td_target(
        self, outcome: Outcome, length: int, value_at: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`[length, B, A]`. `value_at` gives the values at the rows that it is asked for."""
        total, discount, end = n_step(*outcome, self.settings.n_step, length)
        return total + discount * value_at(end)

    def _in_q_units(self, rows: MultiAgentBatch, adapt: bool) -> MultiAgentBatch:
        """With rewards in the unit of the Q-values. With `adapt`, that unit first follows them."""
        if not self.settings.normalize_rewards:
            return rows
        groups, team = {}, None if self.model.config.team == "none" else team_outcome(rows, 1.0)
        for group, batch in rows.groups.items():
            scale, learned = self.model.q_scale(group), team or batch
            if adapt:
                factor = scale.update(learned.reward.reshape(-1, 1), learned.live.flatten())
                self.model.rescale_q(group, factor)
                self.target.rescale_q(group, factor)
            groups[group] = batch._replace(reward=batch.reward / scale.unit)
        return rows._replace(groups=groups)

    @torch.no_grad()
    def _priorities(self, found: Sequence[Mapping[str, Stats]], count: int) -> np.ndarray:
        if not all("td_error" in stats for one in found for stats in one.values()):
            raise ValueError('`prioritized` needs learn() to return statistics with "td_error"')

        def by_item(name: str) -> Tensor:
            shape = count, self.length, self.items, -1
            entries = [torch.cat([one[key][name] for one in found]) for key in found[0]]
            return torch.cat([entry.view(shape) for entry in entries], dim=3)

        live = by_item("live")
        error = torch.where(live, by_item("td_error").abs(), 0)
        mean = error.sum((1, 3)) / live.sum((1, 3)).clamp(min=1)
        return mean.lerp(error.amax((1, 3)), SHARE_OF_LARGEST).flatten().cpu().numpy()

    @torch.no_grad()
    def update_target(self, share: float) -> None:
        """Moves the target network by `share` of the way to the model."""
        torch._foreach_lerp_(self._weight_lists[0], self._weight_lists[1], share)
        torch._foreach_copy_(self._buffer_lists[0], self._buffer_lists[1])

    @torch.no_grad()
    def whole_batch(self, rows: MultiAgentBatch) -> Minibatch:
        rows = self._in_q_units(self.streams.summed(rows, learn=0), adapt=False)
        return _weighted(self.targets(rows, len(rows.live)), 1.0, as_samples)

    def metric_units(self) -> dict[tuple[str, str], float]:
        units = {group: self.model.q_scale(group).unit.item() for group in self.model.policies}
        units[TEAM] = next(iter(units.values()))
        return {
            (name, g): unit**power for name, power in POWERS.items() for g, unit in units.items()
        }

    def to_arrays(self) -> dict[str, Any]:
        state = {"target": to_arrays(self.target), "owed": self.pending, "updates": self.updates}
        if self.replay.config.save_replay:
            state["replay"] = self.replay.to_arrays()
        return state

    def load_arrays(self, arrays: Mapping[str, Any]) -> str | None:
        load_arrays(self.target, arrays["target"])
        self.pending, self.updates = arrays["owed"], arrays["updates"]
        if "replay" in arrays and self.replay.load_arrays(arrays["replay"]):
            return None
        why = "was saved with other settings" if "replay" in arrays else "was not saved"
        return f"The replay {why}, so it is refilled for {self.settings.warmup:,} steps first."


def first_rows(batch: Batch, inputs: Inputs, length: int) -> Samples:
    whole = Samples(inputs, batch.continuous, batch.discrete, batch.live)
    return map_arrays(lambda tensor: tensor[:length], whole)


def pick(tensor: Tensor, rows: Tensor) -> Tensor:
    """From each column of `tensor [T, B, A, ...]`, the `rows [R, B, A]`, as `[R * B * A, ...]`."""
    columns = torch.arange(rows[0].numel(), device=rows.device)
    index = torch.add(columns, rows.flatten(1), alpha=len(columns))
    return take_rows(tensor, 3, index, (index.numel(), *tensor.shape[3:]))


def evaluate_at(function: Callable[[Inputs], Tensor], inputs: Inputs, rows: Tensor) -> Tensor:
    """`function` at the `rows [R, B, A]` of each column. With memory, all rows must be run."""
    if inputs.first is None:
        return function(map_arrays(lambda tensor: pick(tensor, rows), inputs)).view(rows.shape)
    return function(flat(inputs)).view(inputs.first.shape).gather(0, rows)


def _weighted(batch: Minibatch, weight: Scalar, shaped: Callable[[Tensor], Tensor]) -> Minibatch:
    """`shaped` lays each minibatch's samples along the last of the leading axes."""
    weighted = map_arrays(shaped, batch)
    for key, samples in weighted.items():
        share = shaped(batch[key].live * weight) / samples.live.sum(-1, True).clamp(min=1)
        weighted[key] = samples._replace(weight=share)
    return weighted
