"""Keeps a hidden horizon out of an algorithm's targets, whatever the algorithm.

A value is split into what the observation explains, which the algorithm learns, and `Phi(s, t)`,
which a `HorizonValue` learns from the algorithm's errors. The algorithm gets the reward
`r + gamma Phi(s', t + 1) - Phi(s, t)`. Shaping by a potential changes no policy's rank (Ng et al.
1999), and `Phi` is 0 at step 0, so the algorithm's own values are those of an episode's start.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from learner.horizon.clock import RolloutClocks, count_steps
from learner.horizon.watch import HorizonWatch
from learner.inputs import batch_mean, in_chunks, policy_inputs, sum_of_means, team_outcome
from learner.optimizer import Adam, gradients_of
from policies.model import Model
from policies.policy import Inputs
from policies.spec import CLOCK_PART
from rollout.batch import Demos, MultiAgentBatch, Rollout

LR, MAX_GRAD_NORM = 1e-3, 10.0
MINIBATCH, MOST_STEPS = 128, 32
# The algorithm's own values move by the whole error at the same time.
SHARE_OF_ERROR = 0.5


class Potential(NamedTuple):
    """One group's `Phi` and what it was computed from, `[T + 1, B, A, ...]`, and what it adds to
    each reward, `[T, B, A]`. All are in the environment's units.
    """

    value: Tensor
    features: Tensor
    clock: Tensor
    live: Tensor
    shaping: Tensor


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
        for rollout in rollouts:
            for group in self._watches.keys() & rollout.rows.groups.keys():
                clock = self.clocks.of(rollout, group)[:-1]
                self._watches[group].add(rollout.rows.groups[group], clock)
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
            joined = np.concatenate([self.clocks.of(one, group) for one in rollouts], axis=1)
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
            (features,) = in_chunks(partial(self._features, group), policy_inputs(batch))
            clock = batch.obs[CLOCK_PART]
            value = network.forward(features.flatten(0, 2), clock.flatten(0, 2))
            value = value.view(batch.first.shape)
            onward = torch.where(batch.terminated, 0, gamma * value[1:])
            shaping = torch.where(batch.live, onward - value[:-1], 0)
            found[group] = Potential(value, features, clock, batch.live, shaping)
        return found

    def _features(self, group: str, inputs: Inputs) -> list[Tensor]:
        return [self.model.horizon_features(group, inputs)]

    @torch.enable_grad()
    def learn(self, group: str, potential: Potential, error: Tensor) -> None:
        """`error [L, B, A]` is by how much the first `L` rows' targets exceeded their values, in
        the environment's units. A team has one for all its agents, who share it.
        """
        network, optimizer = self.model.horizon_values[group], self._optimizers[group]
        value, features, clock, live = (x[: len(error)].flatten(0, 2) for x in potential[:4])
        if self.model.config.team != "none":
            error = error.expand(-1, -1, potential.live.shape[2]) / len(self.model.env_spec.agents)
        error = torch.where(live, error.flatten(), 0)
        # An error that all rows have is for the algorithm's values to take up.
        target = value + SHARE_OF_ERROR * (error - batch_mean(live, error))
        order = torch.randperm(len(live), device=live.device)
        for some in order.chunk(min(max(len(live) // MINIBATCH, 1), MOST_STEPS)):
            gap = (network.forward(features[some], clock[some]) - target[some]) / network.unit
            mean = torch.where(live[some], gap, 0).square().sum() / live[some].sum().clamp(min=1)
            loss = sum_of_means([(mean, live[some])])
            optimizer.apply(gradients_of(loss, list(optimizer.parameters.values())), LR, loss)

    def to_arrays(self) -> dict[str, Any]:
        """The networks are the model's, and are saved with it."""
        return {group: optimizer.to_arrays() for group, optimizer in self._optimizers.items()}

    def load_arrays(self, arrays: Mapping[str, Any]) -> None:
        for group, moments in arrays.items():
            self._optimizer(group).load_arrays(moments)
            self._watches[group].horizon = self.model.horizons[group]


def shaped(
    rows: MultiAgentBatch, potentials: Mapping[str, Potential], model: Model
) -> MultiAgentBatch:
    """For `rows` whose rewards are in the unit of the Q-values."""
    groups = dict(rows.groups)
    for group, potential in potentials.items():
        reward = groups[group].reward + potential.shaping / model.q_scale(group).unit
        groups[group] = groups[group]._replace(reward=reward)
    return rows._replace(groups=groups)
