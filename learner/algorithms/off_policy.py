"""What updates on a replay share: draws at a set ratio, TD targets, and a target network."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from learner import units
from learner.algorithms.base import (
    HELD_OUT_EVERY,
    HELD_OUT_UNTIL,
    TEAM,
    Context,
    Minibatch,
    Scalar,
    TrainBatch,
    Update,
)
from learner.device.upload import to_device
from learner.horizon.shaping import Potential, shaped
from learner.inputs import (
    Outcome,
    as_samples,
    flat,
    own_outcome,
    policy_inputs,
    split_columns,
    take_rows,
)
from learner.returns import n_step
from learner.statistics import Stats
from policies import data_parallel
from policies.model import Model, load_arrays, to_arrays
from policies.policy import Inputs
from rollout.batch import MultiAgentBatch, map_arrays

# Targets are computed for several minibatches at once, which saves most of their cost. Twice as
# many are taken where neither the target network nor a priority would change in between.
MOST_AT_ONCE = 16
MOST_ROWS_AT_ONCE = 4096
MOST_BYTES_AT_ONCE = 2**25
# A sequence's priority mixes its largest error with its mean (Kapturowski et al. 2019).
SHARE_OF_LARGEST = 0.9
# The scale of logged returns is taken from this many stretches of this many steps.
STRETCHES = 256, 1000


class OffPolicyConfig(Protocol):
    gamma: float
    n_step: int
    minibatch: int
    updates_per_step: float
    unroll: int
    normalize_rewards: bool


class ReplayUpdate(Update):
    """Its Samples have `weight`, and as `target [N]` the n-step return on `next_value`.

    `self.target` is a copy of the model. It is refreshed every `target_every` updates, or else
    moves by `tau` at each. A loss that reports `td_error [N]` can have prioritised replay.
    Minibatches come from the replay, from logged `data`, or half from each.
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
        if (source := context.replay or context.data) is None:
            raise TypeError('a ReplayUpdate needs an Algorithm with data="replay" or "offline"')
        self.settings = settings
        self.held_out, self.hindsight = context.held_out, context.hindsight
        self.tau, self.target_every = tau, target_every
        self.observes_rollouts = self.replay is not None
        vars(self)["target"] = copy.deepcopy(self.model).requires_grad_(False)
        self.device = next(self.model.parameters()).device
        sequences = self.model.config.has_memory
        self.length = source.window if sequences else 1
        self.items = max(settings.minibatch // (settings.unroll if sequences else 1), 1)
        self.logged = 0  # of a minibatch's items
        if self.data:
            self.items = max(self.items, 2)
            self.logged = self.items // 2 if self.replay else self.items
        drawn = self.items * (source.window + 1) * source.row_bytes
        by_size = min(MOST_ROWS_AT_ONCE // settings.minibatch, int(MOST_BYTES_AT_ONCE / drawn))
        is_prioritized = bool(self.replay and self.replay.tree)
        most = MOST_AT_ONCE if is_prioritized or not target_every else 2 * MOST_AT_ONCE
        self.at_once = min(max(by_size, 1), most)
        self.pending = 0.0
        groups = self.model.policies if self.model.config.is_categorical else ()
        self._units = {group: units.ReturnUnit(settings.gamma) for group in groups}
        self.return_units = nn.ModuleDict(self._units)
        both = self.target, self.model
        self._weight_lists: list[list[Tensor]] = [list(model.parameters()) for model in both]
        self._buffer_lists = [list(model.buffers()) for model in both]

    def next_value(self, group: str, inputs: Inputs) -> Any:
        """The value to bootstrap from at `inputs`, `[N]`. No gradient is taken."""
        raise NotImplementedError(f"{type(self).__name__} needs next_value(self, group, inputs).")

    def bootstrap(self, group: str, reward: Tensor, discount: Tensor, value: Any) -> Any:
        """The samples' `target`, from their n-step reward, the discount after it, and `next_value`.

        All have the same leading axes. `value` and the result may have more, or be dicts.
        """
        return reward + discount * value

    def update(self, train_batch: TrainBatch) -> None:
        if self.run_progress >= HELD_OUT_UNTIL:
            self._release_held_out()
        if self.hindsight:
            self.hindsight.observe(train_batch.on_host())
        replay, steps = self.replay, train_batch.steps
        if replay:
            replay.add(train_batch.on_host(), train_batch.columns, steps)
            steps = min(max(replay.steps - replay.config.warmup, 0), steps)
        if self._units and self.settings.normalize_rewards:
            self._follow_returns(train_batch)
        self.pending += steps * self.settings.updates_per_step
        if self.pending < 1 or (replay and not data_parallel.all_learners("a draw", replay.ready)):
            return
        while self.pending >= 1:
            count = self.at_once
            if self.target_every:
                count = min(count, self.target_every - self.updates % self.target_every)
            if train_batch.more_follow and self.pending < count:
                return  # a few large draws cost less than many small ones
            count = min(count, int(self.pending))
            if not self.updates:
                self.update_target(1.0)  # the normalisers have been fitted since it was made
            self.pending -= count
            self._learn_from_draw(count)
            if not self.target_every:
                self.update_target(1 - (1 - self.tau) ** count)
            elif self.updates % self.target_every == 0:
                self.update_target(1.0)
            if self.held_out and (self.updates - 1) % HELD_OUT_EVERY < count:
                self.report_held_out(self._as_one(self.held_out.draw(self.items), self.length))

    def _release_held_out(self) -> None:
        if self.data and self.held_out:
            self.data.extend(self.held_out)
            self.held_out = None

    def start_clocks(self) -> None:
        for data in filter(None, (self.data, self.held_out)):
            data.with_clock = True
        if self.replay:
            self.replay.start_clock()

    def _follow_returns(self, train_batch: TrainBatch) -> None:
        rows = self.streams.summed(train_batch.rows, learn=0) if self.replay else None
        for group, returns in self._units.items():
            if self.data and not self.updates:
                ends, live, reward = self.data.rewards(group, *STRETCHES)
                returns.observe(ends, live, reward * self.streams.weights[0].cpu())
            if rows:
                own, names = rows.groups[group], [name for name, _ in train_batch.columns]
                returns.observe(own.terminated, own.live, own.reward, names)
            self.model.q_scale(group).unit.copy_(returns.unit())

    def _learn_from_draw(self, count: int) -> None:
        sources, replay, own = [], self.replay, self.items - self.logged
        if replay:
            draw = replay.draw(count * own)
            if self.hindsight:
                self.hindsight.relabel(replay, draw)
            sources.append(draw.rows)
        if self.data:
            sources.append(self.data.draw(count * self.logged))
        if len(sources) > 1:
            sources[1] = _with_waits_like(sources[1], sources[0])
        rows = sources[0]
        if len(sources) > 1 or rows.live.device != self.device:
            rows = map_arrays(partial(self._dealt, count), *sources)
        rows = self.keeping_rewards(rows)
        rows = self.streams.summed(rows, learn=self.length)  # only now, so that none is stale
        for group, returns in self._units.items() if self.hindsight else ():
            drawn = rows.groups[group]
            returns.allow_for(drawn.terminated, drawn.live, drawn.reward)
            self.model.q_scale(group).unit.copy_(returns.unit())
        weight: Scalar = 1.0
        if replay and replay.tree:  # Schaul et al. 2016
            exponent = np.interp(self.run_progress, [0, 1], [replay.config.priority_correction, 1])
            odds = draw.odds.reshape(count, -1)
            weights = np.ones((count, self.items), np.float32)
            weights[:, :own] = (odds.min(1, keepdims=True) / odds) ** exponent
            weight = to_device(torch.from_numpy(weights).view(1, -1, 1), self.device)
        found = self._learn_from_rows(rows, weight, count)
        if replay and replay.tree:
            priorities = self._priorities(found).reshape(count, -1)
            replay.prioritize(draw.items, priorities[:, :own].ravel())

    def _learn_from_rows(
        self, rows: MultiAgentBatch, weight: Scalar, count: int
    ) -> list[dict[str, Stats]]:
        if (joined := self.step.compiled_draw(rows, weight, count)) is not None:
            self.updates += count
            return [joined]
        with torch.no_grad():
            rows, potentials = self._as_learned(rows, adapt=True)
            batch = self.targets(rows, self.length)
        found = self.learn_each(_weighted(batch, weight, partial(split_columns, count=count)))
        for group, potential in potentials.items():
            if "td_error" in found[0].get(key := group if group in found[0] else TEAM, ()):
                error = self._by_item(found, key, "td_error").transpose(0, 1).flatten(1, 2)
                if getattr(self.settings, "huber", False):  # or the two would pull apart
                    error = error.clamp(-1, 1)
                # The Q-values have just moved by the same error, so this takes half.
                potential.learn(-error.detach() * weight * self.model.q_scale(group).unit / 2)
        return found

    def _dealt(self, count: int, *tensors: Tensor) -> Tensor:
        """The sources' columns on the device, so that each of `count` minibatches has its share."""
        moved = [to_device(tensor, self.device) for tensor in tensors]
        if len(moved) == 1:
            return moved[0]
        return torch.cat([t.unflatten(1, (count, t.shape[1] // count)) for t in moved], 2).flatten(
            1, 2
        )

    def targets(self, rows: MultiAgentBatch, length: int) -> Minibatch:
        """The first `length` of the drawn `rows` as samples, still `[length, B, A, ...]`."""
        batch = {}
        for group, own in rows.groups.items():
            inputs = policy_inputs(own)
            value_at = partial(evaluate_at, partial(self.next_value, group), inputs)
            target = self.td_target(group, own_outcome(own, self.settings.gamma), length, value_at)
            batch[group] = self.samples_of(own, inputs, length)._replace(target=target)
        return batch

    def td_target(
        self, group: str, outcome: Outcome, length: int, value_at: Callable[[Tensor], Tensor]
    ) -> Any:
        """`[length, B, A]`. `value_at` gives the values at the rows that it is asked for."""
        total, discount, end = n_step(*outcome, self.settings.n_step, length)
        return self.bootstrap(group, total, discount, value_at(end))

    def _as_learned(
        self, rows: MultiAgentBatch, adapt: bool
    ) -> tuple[MultiAgentBatch, dict[str, Potential]]:
        """With rewards in the unit of the Q-values, and shaped for a hidden horizon."""
        potentials = {}
        if self.horizon.is_found:
            potentials = self.horizon.potentials(rows, self.settings.gamma, adapt)
        if self.settings.normalize_rewards:
            rows = units.in_q_units(rows, [self.model, self.target], adapt and not self._units)
        return shaped(rows, potentials, self.model) if potentials else rows, potentials

    def _by_item(self, found: Sequence[Mapping[str, Stats]], key: str, name: str) -> Tensor:
        """A statistic of one entry of the minibatches, `[count, length, items, A]`."""
        agents = 1 if key == TEAM else len(self.model.policies[key].spec.agents)
        joined = torch.cat([one[key][name] for one in found])
        return joined.view(-1, self.length, self.items, agents)

    @torch.no_grad()
    def _priorities(self, found: Sequence[Mapping[str, Stats]]) -> np.ndarray:
        if not all("td_error" in stats for one in found for stats in one.values()):
            raise ValueError('`prioritized` needs learn() to return statistics with "td_error"')

        def by_item(name: str) -> Tensor:
            return torch.cat([self._by_item(found, key, name) for key in found[0]], dim=3)

        live = by_item("live")
        error = torch.where(live, by_item("td_error").abs(), 0)
        mean = error.sum((1, 3)) / live.sum((1, 3)).clamp(min=1)
        return mean.lerp(error.amax((1, 3)), SHARE_OF_LARGEST).flatten().cpu().numpy()

    @torch.no_grad()
    def update_target(self, share: float) -> None:
        """Moves the target network by `share` of the way to the model."""
        torch._foreach_lerp_(self._weight_lists[0], self._weight_lists[1], share)
        torch._foreach_copy_(self._buffer_lists[0], self._buffer_lists[1])

    def whole_batch(self, rows: MultiAgentBatch) -> Minibatch:
        if self.data and not self.replay:
            return self._as_one(self.data.draw(self.items), self.length)
        return self._as_one(rows, len(rows.live))

    @torch.no_grad()
    def _as_one(self, rows: MultiAgentBatch, length: int) -> Minibatch:
        rows = self.keeping_rewards(map_arrays(partial(self._dealt, 1), rows))
        rows, _ = self._as_learned(self.streams.summed(rows, learn=0), adapt=False)
        return _weighted(self.targets(rows, length), 1.0, as_samples)

    def metric_units(self) -> dict[tuple[str, str], float]:
        return units.metric_units(self.model)

    def to_arrays(self) -> dict[str, Any]:
        state = {"target": to_arrays(self.target), "owed": self.pending, "updates": self.updates}
        state["holds_out"] = self.held_out is not None
        if self.hindsight:
            state["goals"] = self.hindsight.watch.to_arrays()
        if self.replay and self.replay.config.save_replay:
            state["replay"] = self.replay.to_arrays()
        return state

    def load_arrays(self, arrays: Mapping[str, Any]) -> str | None:
        load_arrays(self.target, arrays["target"])
        self.pending, self.updates = arrays["owed"], arrays["updates"]
        if self.hindsight and "goals" in arrays:
            self.hindsight.watch.load_arrays(arrays["goals"])
        if not arrays.get("holds_out", True):  # a longer run must not report on what it has learned
            self._release_held_out()
        if not self.replay or ("replay" in arrays and self.replay.load_arrays(arrays["replay"])):
            return None
        why = "was saved with other settings" if "replay" in arrays else "was not saved"
        return f"The replay {why}, so it is refilled for {self.replay.config.warmup:,} steps first."


def _with_waits_like(logged: MultiAgentBatch, replayed: MultiAgentBatch) -> MultiAgentBatch:
    """Logged rows have no padding, so none of them waits."""
    groups = {
        group: batch._replace(waits=torch.zeros_like(batch.first))
        for group, batch in logged.groups.items()
        if replayed.groups[group].waits is not None
    }
    return logged._replace(groups=logged.groups | groups)


def pick(tensor: Tensor, rows: Tensor) -> Tensor:
    """From each column of `tensor [T, B, A, ...]`, the `rows [R, B, A]`, as `[R * B * A, ...]`."""
    columns = torch.arange(rows[0].numel(), device=rows.device)
    index = torch.add(columns, rows.flatten(1), alpha=len(columns))
    return take_rows(tensor, 3, index, (index.numel(), *tensor.shape[3:]))


def evaluate_at(function: Callable[[Inputs], Any], inputs: Inputs, rows: Tensor) -> Any:
    """`function` at the `rows [R, B, A]` of each column. With memory, all rows must be run."""
    if (first := inputs.first) is None:
        found = function(map_arrays(lambda tensor: pick(tensor, rows), inputs))
    else:
        found = function(flat(inputs))
        found = map_arrays(lambda tensor: pick(tensor.unflatten(0, first.shape), rows), found)
    return map_arrays(lambda tensor: tensor.unflatten(0, rows.shape), found)


def _weighted(batch: Minibatch, weight: Scalar, lay_out: Callable[[Tensor], Tensor]) -> Minibatch:
    """`lay_out` puts each minibatch's samples along the last of the leading axes."""
    weighted = map_arrays(lay_out, batch)
    for key, samples in weighted.items():
        share = lay_out(batch[key].live * weight) / samples.live.sum(-1, True).clamp(min=1)
        weighted[key] = samples._replace(weight=share)
    return weighted
