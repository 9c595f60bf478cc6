"""Keeps a hidden horizon out of an algorithm's targets, whatever the algorithm.

A value is split into what the observation explains, which the algorithm learns, and `Phi(s, t)`,
which a `HorizonValue` learns from the algorithm's errors. The algorithm gets the reward
`r + gamma Phi(s', t + 1) - Phi(s, t)`. Shaping by a potential changes no policy's rank (Ng et al.
1999), and `Phi` is 0 at step 0, so the algorithm's own values are those of an episode's start.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learner.horizon.clock import RolloutClocks, count_steps
from learner.horizon.watch import HorizonWatch
from learner.inputs import (
    Outcome,
    as_samples,
    in_chunks,
    in_play,
    mean_where,
    policy_inputs,
    sum_of_means,
    team_outcome,
)
from learner.optimizer import Adam, gradients_of
from learner.returns import gae
from policies.model import Model
from policies.networks.horizon import HorizonValue
from policies.policy import Inputs
from policies.spec import CLOCK_PART
from rollout.batch import Batch, Demos, MultiAgentBatch, Rollout

LR, MAX_GRAD_NORM = 1e-3, 10.0
MINIBATCH, MOST_STEPS = 128, 32
# Until a network has taken this many steps, it makes this many passes over each rollout.
FIRST_STEPS, FIRST_PASSES = 1000, 8


class Potential:
    """One group's `Phi` on some rows. `shaping [T, B, A]` is what it adds to each reward, in the
    environment's units.
    """

    def __init__(
        self, network: HorizonValue, optimizer: Adam, features: Tensor, batch: Batch, gamma: Any
    ) -> None:
        self.network, self.optimizer, self.live = network, optimizer, batch.live
        self.features, self.clock = as_samples(features), as_samples(batch.obs[CLOCK_PART])
        self.discount = torch.where(batch.terminated, 0, gamma)
        self.evaluate()

    @torch.no_grad()
    def evaluate(self) -> None:
        self.value = self.network.forward(self.features, self.clock)
        value = self.value.view(-1, *self.live.shape[1:])
        self.shaping = torch.where(self.live, self.discount * value[1:] - value[:-1], 0)

    @torch.enable_grad()
    def learn(self, error: Tensor) -> None:
        """`error [L, B, A]` is by how much the first `L` rows' targets exceed their values, in the
        environment's units. A team has one error, `[L, B, 1]`, which its agents share.
        """
        network, optimizer, live = self.network, self.optimizer, self.live[: len(error)]
        if error.shape != live.shape:
            error = error / live.sum(2, keepdim=True).clamp(min=1)
        count = live.numel()
        target = self.value[:count] + torch.where(live, error, 0).flatten()
        counts = live.flatten() & (self.clock[:count, 0] > 0)
        order = torch.randperm(count, device=live.device)
        for some in order.chunk(min(max(count // MINIBATCH, 1), MOST_STEPS)):
            gap = network.forward(self.features[some], self.clock[some]) - target[some]
            loss = mean_where(counts[some], (gap / network.unit).square())
            loss = sum_of_means([(loss, counts[some])])
            optimizer.apply(gradients_of(loss, list(optimizer.parameters.values())), LR, loss)


class Horizon:
    """Until a horizon is found it only watches, and the model has no network for it."""

    def __init__(self, model: Model) -> None:
        self.model, self.clocks = model, RolloutClocks()
        has_values = model.team or all(map(model.has_value, model.policies))
        watched = model.policies if has_values and not model.config.clock else ()
        self._watches = {group: HorizonWatch() for group in watched}
        self._optimizers: dict[str, Adam] = {}

    @property
    def is_found(self) -> bool:
        return bool(self._optimizers)

    def watch(self, rollouts: Sequence[Rollout]) -> list[tuple[int, str]]:
        """Returns what the user should know, as log levels and messages."""
        for group in self._watches.keys() & rollouts[0].rows.groups.keys():
            for rollout, clock in zip(rollouts, self.clocks.of(rollouts, group), strict=True):
                self._watches[group].add(rollout.rows.groups[group], clock[:-1])
        return self._follow_watches()

    def watch_data(self, demos: Mapping[str, Demos]) -> list[tuple[int, str]]:
        for group in self._watches.keys() & demos.keys():
            own = demos[group]
            self._watches[group].add(own, count_steps(0, own.first, own.live[:-1]))
        return self._follow_watches()

    def _follow_watches(self) -> list[tuple[int, str]]:
        notices = []
        for group, watch in self._watches.items():
            if watch.horizon > self.model.horizons.get(group, 0):
                message = (
                    f"Episodes terminate at step {watch.horizon}, which the observation does not "
                    "show. From now on, values also follow the step count."
                )
                notices.append((logging.INFO, message))
                self.model.set_horizon(group, watch.horizon)
                self._optimizer(group)
        return notices

    def _optimizer(self, group: str) -> Adam:
        if group not in self._optimizers:
            parameters = dict(self.model.horizon_values[group].named_parameters())
            self._optimizers[group] = Adam(parameters, MAX_GRAD_NORM)
        return self._optimizers[group]

    def with_clock(
        self, rows: MultiAgentBatch, rollouts: Sequence[Rollout], columns: range
    ) -> MultiAgentBatch:
        """`rows` are these `columns` of the joined rollouts, and then perhaps padding."""
        groups = {}
        for group, batch in rows.groups.items():
            joined = np.concatenate(self.clocks.of(rollouts, group), axis=1)
            clock = np.zeros((*batch.first.shape, 1), np.float32)
            clock[:, : len(columns), :, 0] = joined[:, columns]
            part = torch.from_numpy(clock).to(batch.first.device)
            groups[group] = batch._replace(obs=batch.obs | {CLOCK_PART: part})
        return rows._replace(groups=groups)

    @torch.no_grad()
    def potentials(self, rows: MultiAgentBatch, gamma: Any, adapt: bool) -> dict[str, Potential]:
        """By group, for those that have a horizon. `rows` have their clock, and one reward each."""
        found = {}
        for group, network in self.model.horizon_values.items():
            batch = rows.groups[group]
            if adapt:
                paid = batch if self.model.config.team == "none" else team_outcome(rows, 1.0)
                network.observe(paid.reward, paid.live)
            if self.model.config.team != "none":
                batch = batch._replace(live=in_play(batch))
            (features,) = in_chunks(partial(self._features, group), policy_inputs(batch))
            found[group] = Potential(network, self._optimizers[group], features, batch, gamma)
        return found

    def _features(self, group: str, inputs: Inputs) -> list[Tensor]:
        return [self.model.whole_features(group, inputs)]

    def to_arrays(self) -> dict[str, Any]:
        """The networks are the model's, and are saved with it."""
        return {group: optimizer.to_arrays() for group, optimizer in self._optimizers.items()}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        for group, moments in arrays.items():
            self._optimizer(group).load_arrays(moments)
            self._watches[group].horizon = self.model.horizons[group]


def shaping_of(potentials: Sequence[Potential], live: Tensor) -> Tensor:
    """What is added to the rewards of the rows `live`: one group's, or a team's, `[T, B, 1]`."""
    return torch.stack([one.shaping.sum_to_size(live.shape) for one in potentials]).sum(0)


def fit_to_rollout(
    potentials: Sequence[Potential],
    outcome: Outcome,
    value: Tensor,
    lam: float,
    q: Tensor | None = None,
) -> None:
    """Fits them to what `value [T + 1, B, A]`, or the actions' `q`, leaves of the lambda-returns.

    At first it does so several times over, as a policy may never try again what it has given up
    while the values were wrong.
    """
    is_new = min(float(one.optimizer.state["step"]) for one in potentials) < FIRST_STEPS
    for _ in range(FIRST_PASSES if is_new else 1):
        reward = outcome.reward + shaping_of(potentials, outcome.live)
        error = gae(reward, outcome.discount, value, outcome.live, lam)
        for potential in potentials:
            potential.learn(error if q is None else error + value[:-1] - q)
            potential.evaluate()


def shaped(
    rows: MultiAgentBatch, potentials: Mapping[str, Potential], model: Model
) -> MultiAgentBatch:
    """For `rows` whose rewards are in the unit of the Q-values."""
    groups = dict(rows.groups)
    for group, potential in potentials.items():
        reward = groups[group].reward + potential.shaping / model.q_scale(group).unit
        groups[group] = groups[group]._replace(reward=reward)
    return rows._replace(groups=groups)
